"""Whether a part treats each token by itself, so that it can run on a few at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..core.open_sizes import Expression, Symbols, shape_under, symbols_in
from .serialization import INPUT, OUTPUT, Nodes, is_pointwise

_BY_SHAPE = "reshape", "expand"
# Each of these, if its result still has the tokens as an axis of their own, has worked along other axes.
_ALONG_OTHER_AXES = """
linear getitem _to_copy alias amax cat detach index_select mean native_layer_norm permute select slice split
split_with_sizes squeeze stack sum t transpose unbind unsqueeze var var_mean
"""


@dataclass(frozen=True)
class TokenAxes:
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    """The axis of the tokens in each. Those without one are the same for all tokens."""
    largest: list[tuple[int, list[Expression]]]
    """The item sizes and shapes of the products, which are the large tensors that a plan has to store."""
    results: list[tuple[int, list[Expression]]]

    def bytes_spared(self, symbols: Symbols) -> int:
        """Return by how much the largest product is larger than the results."""
        sizes = (
            [size * math.prod(shape_under(x, symbols)) for size, x in some] for some in (self.largest, self.results)
        )
        return max(next(sizes), default=0) - sum(next(sizes))


def token_axes(nodes: Nodes, symbol: str) -> TokenAxes | None:
    """Return where the tokens are, if `symbol` counts tokens that the part treats each by itself."""
    axes: dict[int, int | None] = {}
    """For each node that depends on the tokens or on their number. Sizes and lists of tensors have no axis."""
    for place, (target, args, kwargs, kind) in enumerate(nodes[:-1]):
        name, read = target.split(".")[target.startswith("aten.")], [x for x in _read([args, kwargs]) if x in axes]
        own = [at for at, size in enumerate(kind[1]) if symbol in symbols_in(size)] if kind else []
        if name == "sym_size":
            axes |= {place: None} if read and axes[read[0]] == args[1] else {}
        elif own or (read and name != "device_of"):
            if kind and (len(own) != 1 or kind[1][own[0]] != symbol):
                return None
            if target != INPUT and not _keeps_tokens(nodes, place, name, [x for x in read if nodes[x][3]], axes):
                return None
            if name not in _BY_SHAPE and any(nodes[x][0].startswith("aten.sym_size") for x in read):
                return None
            axes[place] = own[0] if own else None
    inputs = [at for at, node in enumerate(nodes) if node[0] == INPUT and node[3]]
    outputs, products = _read(nodes[-1][1]), [at for at in axes if nodes[at][0] == "linear"]
    assert nodes[-1][0] == OUTPUT
    types = ([(getattr(torch, nodes[x][3][0]).itemsize, nodes[x][3][1]) for x in some] for some in (products, outputs))
    return TokenAxes(tuple(map(axes.get, inputs)), tuple(map(axes.get, outputs)), *types)


def _keeps_tokens(nodes: Nodes, place: int, name: str, tensors: list[int], axes: dict[int, Any]) -> bool:
    target, args, _, kind = nodes[place]
    if name == "reshape" and tensors:
        before, symbol = nodes[tensors[0]][3][1], nodes[tensors[0]][3][1][axes[tensors[0]]]
        leading = ([size for size in shape[: shape.index(symbol)] if size != 1] for shape in (before, kind[1]))
        return next(leading) == next(leading)
    if name in ("index_select", "native_layer_norm") and args[0]["value"] in tensors:
        return name != "index_select" and axes[args[0]["value"]] < len(nodes[args[0]["value"]][3][1]) - len(args[1])
    return name in _BY_SHAPE or name in _ALONG_OTHER_AXES.split() or is_pointwise(target)


def _read(argument: Any) -> list[int]:
    """Return the places of the nodes in an argument."""
    if isinstance(argument, dict) and "value" in argument and isinstance(argument["value"], int) and len(argument) == 1:
        return [argument["value"]]
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list) else ()
    return [place for item in items for place in _read(item)]
