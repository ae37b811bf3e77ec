"""A traced part: PyTorch's operators as JSON, and running them. Its name holds all of it, for any process to read."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.open_sizes import Expression, Symbols, bind, evaluate, shape_under
from ..cuda.channels_last import convolve
from ..models.parts import Part, Tensors
from ..store.manifest import Shapes

LINEAR = "linear"
"""The operator that calls one of the block's `StoredLinear` layers, whose format says how the product runs."""
Node = tuple[str, list[Any], dict[str, Any], list[int]]
"""An operator, its arguments, and the numbers of the values that it gives."""

_NARROW = torch.float16, torch.bfloat16


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


_OWN: dict[str, Any] = {
    # The trace's strides are not those of a part's inputs.
    **dict.fromkeys(("view.default", "_unsafe_view.default"), torch.reshape),
    "copy.default": _copy,
    "convolve.default": convolve,
}


@dataclass
class Frame:
    """One run of some nodes."""

    block: Any
    device: torch.device
    symbols: Symbols
    values: dict[int, Tensor]
    in_float32: bool = False

    def run(self, node: Node) -> None:
        name, args, kwargs, results = node
        given = self._decode(args)
        if name == LINEAR:
            result = self.block.get_submodule(given[0])(given[1])
        else:
            result = _operator(name)(*given, **{key: self._decode(each) for key, each in kwargs.items()})
        self.values.update(zip(results, [result] if isinstance(result, Tensor) else result, strict=True))

    def _decode(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self._decode(each) for each in argument]
            case {"value": number}:
                return self.values[number]
            case {"size": expression}:
                return evaluate(expression, self.symbols)
            case {"weight": name}:
                weight = _weight(self.block, name)
                return weight.float() if self.in_float32 and weight.dtype in _NARROW else weight
            case {"torch": name}:
                return torch.float32 if self.in_float32 and getattr(torch, name) in _NARROW else getattr(torch, name)
            case {"device": _}:
                return self.device
        return argument


@dataclass(frozen=True)
class TracedPart(Part):
    """`layers` has the names of its weights. Each symbol is by itself the length of an axis of some input."""

    shapes: tuple[list[Expression], ...] = ()

    def weights(self, block: nn.Module) -> dict[str, Tensor]:
        return {name: _weight(block, name) for name in self.layers}

    def with_symbols(self, low: Shapes, usual: Shapes, high: Shapes, symbol: Callable[[int], Any] = int) -> Shapes:
        """For a plan of this range: shapes whose open sizes come from `symbol(an example other than 1)`."""
        sizes, least, most = (_symbols(self.shapes, each) for each in (usual, low, high))
        symbols = {name: size if least[name] == most[name] else symbol(max(size, 2)) for name, size in sizes.items()}
        return tuple(shape_under(shape, symbols) for shape in self.shapes)


def name_of(title: str, inputs: Sequence[Any], weights: Sequence[str], nodes: Sequence[Node], results: Any) -> str:
    """`inputs` has the shape and dtype of the first values."""
    return f"{title} {json.dumps([inputs, weights, nodes, results], separators=(',', ':'))}"


@functools.lru_cache(1024)
def part_named(name: str) -> TracedPart:
    inputs, weights, nodes, results = json.loads(name.partition(" ")[2])
    shapes, dtypes = zip(*inputs, strict=True)
    unused = last_uses([list(values_in(node[1:3])) for node in nodes], results)

    def function(block: nn.Module, *given: Tensor) -> Tensors:
        widened = any(each.dtype != getattr(torch, own) for each, own in zip(given, dtypes, strict=True))
        symbols = _symbols(shapes, [each.shape for each in given])
        frame = Frame(block, given[0].device, symbols, dict(enumerate(given)), widened)
        for node, done in zip(nodes, unused, strict=True):
            frame.run(node)
            for number in done:
                del frame.values[number]
        return tuple(frame.values[number].contiguous() for number in results)

    return TracedPart(name, function, tuple(weights), batched=0, dtypes=dtypes, any_shape=False, shapes=shapes)


def found_in(argument: Any, tag: str) -> list[Any]:
    """The content of each encoded argument of one kind."""
    if isinstance(argument, dict) and argument.keys() == {tag}:
        return [argument[tag]]
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list | tuple) else ()
    return [each for item in items for each in found_in(item, tag)]


def values_in(argument: Any) -> list[int]:
    return found_in(argument, "value")


def last_uses(reads: Sequence[Sequence[int]], kept: Sequence[int]) -> list[list[int]]:
    """For each step, the values that no later one reads, so that their memory is freed at once."""
    last = {number: at for at, numbers in enumerate(reads) for number in numbers if number not in kept}
    return [[number for number, used in last.items() if used == at] for at in range(len(reads))]


def _symbols(expressions: Sequence[Sequence[Expression]], shapes: Sequence[Sequence[int]]) -> Symbols:
    return bind([size for shape in expressions for size in shape], [size for shape in shapes for size in shape])


def _weight(block: Any, name: str) -> Tensor:
    *path, own = name.split(".")
    for each in path:
        block = block._modules[each]
    return block._parameters[own]


@functools.cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return _OWN.get(name) or getattr(getattr(torch.ops.aten, packet), overload)
