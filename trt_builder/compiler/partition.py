"""From a block's recorded operators to its program: one part for each stretch between two call-outs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..core.errors import NotCovered
from ..core.open_sizes import LONGEST, Expression, allowing_ones, bind, renamed, symbols_in
from ..core.records import dtype_name
from ..cuda.symbolic import example_of, expression_of
from ..graph.block import SIZE_INPUT, Program, Step, view_step
from ..graph.part import LINEAR, Node, found_in, name_of, values_in
from .tracing.recorder import Operation, Recorder


def cut(block: nn.Module, recorded: Recorder) -> Program:
    outputs = [*recorded.results, *(value for _, value in recorded.written)]
    cutter, sizes = _Cutter(block, recorded), tuple(map(expression_of, recorded.sizes))
    counts = (expression_of(math.prod(tensor.shape)) for tensor in recorded.values)
    axes = (expression_of(size) for tensor in recorded.values for size in tensor.shape if example_of(size))
    found = recorded.symbols.guards()
    guards = [*map(allowing_ones, found), *(["GreaterThan", size, 1] for size in axes if isinstance(size, list))]
    return Program(
        sizes,
        _distinct(guard for guard in guards if guard is not True),
        _distinct(guard for guard in found if allowing_ones(guard) != guard),
        _distinct(["LessThan", count, LONGEST] for count in counts if not _is_fixed(count) or count > LONGEST),
        bind(sizes, list(map(example_of, recorded.sizes))),
        cutter.steps(outputs),
        recorded.result,
        recorded.results,
        tuple(map(expression_of, recorded.leaves.numbers)),
        recorded.written,
        recorded.returned,
    )


class _Cutter:
    """A view is made again wherever it is read, so that no part copies one out."""

    def __init__(self, block: nn.Module, recorded: Recorder) -> None:
        self._block, self._values, self._operations = block, recorded.values, recorded.operations
        self._makers = {number: at for at, each in enumerate(self._operations) for number in each.outputs}

    def steps(self, outputs: list[int]) -> tuple[Step, ...]:
        """Made from the end, because a part gives only what is read after it."""
        calls = [at for at, each in enumerate(self._operations) if each.call]
        steps, wanted = self._views(outputs), set(self._bases(outputs))
        for start, end in reversed(list(zip([-1, *calls], [*calls, len(self._operations)], strict=True))):
            if results := sorted(number for number in wanted if start < self._makers.get(number, -1) < end):
                steps.insert(0, self._part(calls.index(start) + 2 if start >= 0 else 1, start, results))
                wanted.update(steps[0].inputs)
            if start >= 0:
                steps[:0] = self._call(self._operations[start])
                wanted.update(self._bases(values_in(self._operations[start].args)))
        return tuple(steps)

    def _call(self, operation: Operation) -> list[Step]:
        assert operation.call is not None
        inputs = values_in(operation.args)
        call = replace(operation.call, numbers=tuple(map(expression_of, operation.call.numbers)))
        step = Step(tuple(inputs), tuple(operation.outputs), call=call, shapes=tuple(map(self._shape, inputs)))
        return [*self._views(inputs), step]

    def _views(self, wanted: Iterable[int]) -> list[Step]:
        nodes = [_node(self._operations[at]) for at in self._needed(wanted, len(self._operations))[0]]
        if found_in(nodes, "weight"):
            raise NotCovered("they hand a weight on")
        return list(map(view_step, nodes))

    def _bases(self, wanted: Iterable[int]) -> list[int]:
        return self._needed(wanted, len(self._operations))[1]

    def _needed(self, wanted: Iterable[int], after: int) -> tuple[list[int], list[int]]:
        """The views, and the operations after a place, that give some values. Then the values that those start from."""
        operations, inputs, pending = set(), set(), list(wanted)
        while pending:
            at = self._makers.get(number := pending.pop(), -1)
            if at < 0 or (at <= after and not self._operations[at].is_view):
                inputs.add(number)
            elif at not in operations:
                operations.add(at)
                pending += values_in([self._operations[at].args, self._operations[at].kwargs])
        return sorted(operations), sorted(inputs)

    def _part(self, count: int, after: int, results: list[int]) -> Step:
        """Values and symbols are numbered afresh, so that equal parts of two programs share their plans."""
        places, inputs = self._needed(results, after)
        nodes, shapes = [_node(self._operations[at]) for at in places], list(map(self._shape, inputs))
        axes = [size for shape in shapes for size in shape]
        used = dict.fromkeys(name for size in (*axes, *found_in(nodes, "size")) for name in symbols_in(size))
        size_inputs: list[Expression] = [name for name in used if name not in axes] or [1] * (not inputs)
        shapes += [[length] for length in size_inputs]
        dtypes = [self._values[number].dtype for number in inputs] + [SIZE_INPUT] * len(size_inputs)
        names = {name: f"s{at}" for at, name in enumerate(used)}
        order = [*inputs, *[None] * len(size_inputs), *(number for node in nodes for number in node[3])]
        numbers = {number: at for at, number in enumerate(order)}

        def local(argument: Any) -> Any:
            if isinstance(argument, dict) and argument.keys() == {"value"}:
                return {"value": numbers[argument["value"]]}
            return _with_sizes(argument, lambda size: renamed(size, names), local)

        own = [(name, local(args), local(kwargs), [numbers[n] for n in given]) for name, args, kwargs, given in nodes]
        described = [
            ([renamed(n, names) for n in shape], dtype_name(x)) for shape, x in zip(shapes, dtypes, strict=True)
        ]
        name = name_of(f"part{count}", described, self._weights(nodes), own, [numbers[number] for number in results])
        return Step(tuple(inputs), tuple(results), name, tuple(size_inputs), shapes=tuple(shapes))

    def _weights(self, nodes: Sequence[Node]) -> list[str]:
        layers = (node[1][0] for node in nodes if node[0] == LINEAR)
        of_products = (name for path in layers for name, _ in self._block.get_submodule(path).named_parameters(path))
        return sorted({*of_products, *found_in(nodes, "weight")})

    def _shape(self, number: int) -> list[Expression]:
        return list(map(expression_of, self._values[number].shape))


def _node(operation: Operation) -> Node:
    def settled(argument: Any) -> Any:
        return _with_sizes(argument, expression_of, settled)

    return operation.name, settled(operation.args), settled(operation.kwargs), operation.outputs


def _with_sizes(argument: Any, change: Any, inner: Any) -> Any:
    if isinstance(argument, list):
        return list(map(inner, argument))
    if not isinstance(argument, dict):
        return argument
    if argument.keys() == {"size"}:
        return size if _is_fixed(size := change(argument["size"])) else {"size": size}
    return {key: inner(each) for key, each in argument.items()}


def _distinct(guards: Iterable[Expression]) -> tuple[Expression, ...]:
    return tuple({str(guard): guard for guard in guards}.values())


def _is_fixed(size: Expression) -> bool:
    return isinstance(size, int | float)
