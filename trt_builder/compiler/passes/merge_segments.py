"""Code that modulates a sequence segment by segment becomes one expression, in which each token looks up its row.

Written in place, each element would pass through every segment's arithmetic under a mask. The part is then also the
same for any number and lengths of segments.
"""

import itertools
from typing import Any

import sympy
import torch
from torch import fx

from ...graph import operators as ops
from .rewriting import EXAMPLE, TIES, aten, call_before, calls_of, is_call, only_reader, replace, shape_of

_WRITE = aten.slice_scatter.default
Bounds = tuple[Any, Any]


class _Unlike(Exception):
    """The segments differ in more than their rows."""


def merge_segments(module: fx.GraphModule) -> None:
    lookups: dict[Any, fx.Node] = {}
    for last in [x for x in calls_of(module, _WRITE) if not is_call(only_reader(x), _WRITE)]:
        writes, chain = _writes_before(last)
        ends: list[Any] = [0, *itertools.chain(*writes), shape_of(last)[0]] if len(writes) > 1 else []
        meeting = [pair for pair in zip(ends[::2], ends[1::2], strict=True) if pair[0] != pair[1]]
        if not (ends and all(_can_tie(module, *pair) for pair in meeting)):
            continue
        try:
            replace(last, _Merger(last, list(writes), chain, lookups).merged(list(writes.values())))
        except _Unlike:
            continue
        module.meta.setdefault(TIES, []).extend((first.name, second.name) for first, second in meeting)


def _writes_before(last: Any) -> tuple[dict[Bounds, Any], set[fx.Node]]:
    """Return what was written last into each segment of a sequence, in the code's order, and the writes' nodes."""
    chain: list[Any] = []
    while is_call(last, _WRITE) and len(last.args) == 5 and last.args[2] == 0 and len(shape_of(last)) == 2:
        chain.insert(0, last)
        last = last.args[0]
        if not all(is_call(user, _WRITE, aten.slice.Tensor) for user in last.users):
            break
    return {write.args[3:]: write.args[1] for write in chain}, set(chain)


def _can_tie(module: fx.GraphModule, *sizes: Any) -> bool:
    """Tell whether two sizes are symbols that were equal in the example. The trace will then require that."""
    example = module.meta.get(EXAMPLE, {})
    values = {example.get(size.name) if isinstance(size, sympy.Symbol) else None for size in sizes}
    return len(values) == 1 and None not in values


class _Merger:
    def __init__(self, last: fx.Node, segments: list[Bounds], chain: set[fx.Node], lookups: dict[Any, fx.Node]) -> None:
        self._last, self._segments, self._chain, self._lookups = last, segments, chain, lookups

    def merged(self, values: list[Any]) -> Any:
        """Return what stands for one value of each segment's."""
        first = values[0]
        if not isinstance(first, fx.Node):
            return _common(values)
        target = _common([getattr(each, "target", None) for each in values])
        if target is aten.slice.Tensor:
            return _common([self._whole(*pair) for pair in zip(values, self._segments, strict=True)])
        if target is aten.select.int and len(shape_of(first)) == 1 and _common([x.args[1] for x in values]) == 0:
            table, rows = _common([each.args[0] for each in values]), [each.args[2] for each in values]
            return self._call(first, aten.index_select.default, table, 0, self._lookup(rows))
        if torch.Tag.pointwise not in getattr(target, "tags", ()) and target is not aten._to_copy.default:
            raise _Unlike
        arguments = [self.merged(list(some)) for some in zip(*(each.args for each in values), strict=True)]
        return self._call(first, target, *arguments, **_common([each.kwargs for each in values]))

    def _whole(self, piece: Any, bounds: Bounds) -> fx.Node:
        """Return the sequence that a segment was cut from, as it was before any other segment was written."""
        source = piece.args[0]
        while source in self._chain and source.args[3:] != bounds:
            source = source.args[0]
        if piece.args[1:] != (0, *bounds) or source in self._chain or shape_of(source)[0] != shape_of(self._last)[0]:
            raise _Unlike
        return source

    def _lookup(self, rows: list[Any]) -> fx.Node:
        given = [end for _, end in self._segments], rows
        if (key := str(given)) not in self._lookups:
            graph = self._last.graph
            *inputs, last = (node for node in graph.nodes if node.op == "placeholder")
            with graph.inserting_after(last):  # Before all else, since it is made between parts.
                self._lookups[key] = graph.call_function(ops.segment_rows, (inputs[1], *given))
            self._lookups[key].meta = {"shape": shape_of(self._last)[:1], "dtype": torch.int32}
        return self._lookups[key]

    def _call(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = call_before(self._last, target, *args, **kwargs)
        node.meta = {"shape": [shape_of(self._last)[0], *shape_of(like)[-1:]], "dtype": like.meta["dtype"]}
        return node


def _common(values: list[Any]) -> Any:
    if any(each != values[0] for each in values):
        raise _Unlike
    return values[0]
