"""Whether a part treats each token by itself, or each row with its neighbours, and so can run on a few at a time."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from ..core.open_sizes import Expression, Symbols, shape_under, symbols_in
from .serialization import INPUT, Nodes, is_pointwise

_SIZES, _BY_SHAPE = ("aten.sym_size.int", "size.mul"), ("reshape", "expand")
# Each of these, if its result still has all the tokens along one axis, has worked along other axes.
_ALONG_OTHER_AXES = """
linear getitem _to_copy alias amax cat detach mean permute select slice split split_with_sizes squeeze stack sum t
transpose unbind unsqueeze var var_mean
"""
Types = list[tuple[int, list[Expression]]]
"""Item sizes and shapes."""


@dataclass(frozen=True)
class TokenAxes:
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    """The axis of the tokens in each. Those without one are the same for all tokens."""
    products: Types
    """These are the large tensors that a plan has to store."""
    results: Types
    images: Types
    """Those that a plan has to store for its convolutions."""
    halo: int
    """So many tokens to either side of one may bear on its result."""

    def largest_image(self, symbols: Symbols) -> int:
        return max(_bytes(self.images, symbols), default=0)

    def bytes_spared(self, symbols: Symbols) -> int:
        """Return by how much the largest product is larger than the results."""
        return max(_bytes(self.products, symbols), default=0) - sum(_bytes(self.results, symbols))


def token_axes(nodes: Nodes, symbol: str) -> TokenAxes | None:
    """Return where the tokens are, if `symbol` counts tokens, frames or rows, and only convolutions mix those."""
    axes: dict[int, int | None] = {}
    """For each node that depends on the tokens or on their number. Sizes and lists of tensors have no axis."""
    for place, (target, args, kwargs, kind) in enumerate(nodes[:-1]):
        read = [at for at in _read([args, kwargs]) if at in axes]
        own = [axis for axis, size in enumerate(kind[1]) if symbol in symbols_in(size)] if kind else []
        if target in _SIZES:
            axes |= {place: None} if read and (target == "size.mul" or axes[read[0]] == args[1]) else {}
        elif own or (read and target != "device_of"):
            if kind and not (len(own) == 1 and _is_a_multiple(kind[1][own[0]], symbol)):
                return None
            axes[place] = own[0] if own else None
            if target != INPUT and not _keeps_tokens(nodes, place, read, axes):
                return None
    inputs = [at for at, node in enumerate(nodes) if node[0] == INPUT and node[3]]
    outputs, products = _read(nodes[-1][1]), [at for at in axes if nodes[at][0] == "linear"]
    convolutions, doubled = ([at for at in axes if nodes[at][0] == name] for name in ("convolve", "upsample"))
    convolved = [x for at in convolutions if (x := nodes[at][1][0]["value"]) not in inputs]
    halo = len(doubled) + sum(_padding(nodes, at, axes) or 0 for at in convolutions)
    stored = _types(nodes, products), _types(nodes, outputs), _types(nodes, convolved + doubled)
    return TokenAxes(tuple(map(axes.get, inputs)), tuple(map(axes.get, outputs)), *stored, halo)


def _types(nodes: Nodes, places: list[int]) -> Types:
    return [(getattr(torch, nodes[at][3][0]).itemsize, nodes[at][3][1]) for at in places]


def _padding(nodes: Nodes, place: int, axes: dict[int, Any]) -> int | None:
    """Return a convolution's padding along the tokens, if it leaves each where it is."""
    x, weight, *_, (stride, padding, _, _) = nodes[place][1]
    axis, source = axes[place], x["value"]
    if axis not in range(1, len(stride) + 1) or axes.get(source) != axis or weight["value"] in axes:
        return None
    keeps_length = nodes[source][3][1][axis] == nodes[place][3][1][axis]
    return padding[axis - 1] if keeps_length and stride[axis - 1] == 1 else None


def _is_a_multiple(size: Expression, symbol: str) -> bool:
    factors = size[1:] if isinstance(size, list) and size[0] == "Mul" else [size]
    return symbol in factors and list(symbols_in(size)).count(symbol) == 1


def _keeps_tokens(nodes: Nodes, place: int, read: list[int], axes: dict[int, Any]) -> bool:
    target, args, *_ = nodes[place]
    name, tensors = target.split(".")[target.startswith("aten.")], [at for at in read if nodes[at][3]]
    if name not in _BY_SHAPE and any(nodes[at][0] in _SIZES for at in read):
        return False
    if name == "reshape" and tensors:  # With the same axes before it, the symbol stays the outermost factor of its own.
        before, after = ([size for size in nodes[at][3][1][: axes[at]] if size != 1] for at in (tensors[0], place))
        return before == after
    if target == "convolve":
        return _padding(nodes, place, axes) is not None
    if target == "upsample":
        return read == [args[0]["value"]] and axes[place] in (1, 2)
    if name == "index_select":
        return args[0]["value"] not in read
    if name == "native_layer_norm":
        return axes[tensors[0]] < len(nodes[tensors[0]][3][1]) - len(args[1])
    if name == "slice" and args[2:] == [0, sys.maxsize]:
        return True
    if name in ("cat", "slice", "split", "split_with_sizes") and tensors:  # Along the tokens they keep a multiple too.
        axis = args[{"cat": 1, "slice": 1}.get(name, 2) :][:1] or [0]
        return all(axis[0] % len(nodes[at][3][1]) != axes[at] for at in tensors)
    return name in _BY_SHAPE or name in _ALONG_OTHER_AXES.split() or is_pointwise(target)


def _bytes(types: Types, symbols: Symbols) -> list[int]:
    return [size * math.prod(shape_under(shape, symbols)) for size, shape in types]


def _read(argument: Any) -> list[int]:
    """Return the places of the nodes in an argument."""
    match argument:
        case {"value": int(place)}:
            return [place]
        case dict() | list():
            return [
                place for item in (argument.values() if type(argument) is dict else argument) for place in _read(item)
            ]
    return []
