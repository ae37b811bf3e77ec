"""FX graphs to and from plain data. PyTorch's own formats are pickles, or are tied to one of its releases.

A graph is a list of nodes, each `[target, args, kwargs, type]`. An argument names an earlier node by its place.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core.open_sizes import ARITHMETIC, Expression
from ..core.records import dtype_name
from . import convolutions  # noqa: F401 - It registers its operators.
from .operators import OPERATORS

Nodes = list[list[Any]]
TensorType = tuple[str, list[Expression]]
"""A dtype's name and a shape. A node of one tensor has it as `meta["type"]`."""
INPUT, OUTPUT = "input", "output"
_TARGETS: dict[str, Any] = {
    "getitem": operator.getitem,
    **OPERATORS,
    **{f"size.{x.__name__}": x for x in ARITHMETIC.values()},
}
_NAMES = {target: name for name, target in _TARGETS.items()}


def save(graph: fx.Graph) -> Nodes:
    places = {node: at for at, node in enumerate(graph.nodes)}

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(plain, argument))
        if isinstance(argument, fx.Node):
            return {"value": places[argument]}
        return {"torch": dtype_name(argument)} if isinstance(argument, torch.dtype | torch.memory_format) else argument

    def name(node: fx.Node) -> str:
        return {"placeholder": INPUT, "output": OUTPUT}.get(node.op) or _NAMES.get(node.target) or str(node.target)

    return [
        [name(node), plain(node.args), {key: plain(x) for key, x in node.kwargs.items()}, node.meta.get("type")]
        for node in graph.nodes
    ]


def load(nodes: Nodes, scope: str, swaps: Mapping[Any, Any] | None = None) -> fx.GraphModule:
    """Rebuild a graph whose first input is called `scope`. `swaps` has others for some of its operators and dtypes."""
    graph, made, swaps = fx.Graph(), list[fx.Node](), swaps or {}

    def argument(plain: Any) -> Any:
        match plain:
            case list():
                return list(map(argument, plain))
            case {"value": place}:
                return made[place]
            case {"torch": name}:
                return swaps.get(getattr(torch, name), getattr(torch, name))
        return plain

    for name, args, kwargs, kind in nodes:
        if name == INPUT:
            node = graph.placeholder(f"x{len(made)}" if made else scope)
        elif name == OUTPUT:
            node = graph.output(tuple(argument(args[0])))
        else:
            target = swaps.get(_target(name), _target(name))
            node = graph.call_function(target, tuple(argument(args)), {key: argument(x) for key, x in kwargs.items()})
        node.meta["type"] = kind
        made.append(node)
    return fx.GraphModule(nn.Module(), graph)


def is_view(target: Any) -> bool:
    return bool(getattr(target, "is_view", False))


def is_pointwise(name: str) -> bool:
    return torch.Tag.pointwise in getattr(_target(name), "tags", ())


def _target(name: str) -> Callable[..., Tensor]:
    if name in _TARGETS:
        return _TARGETS[name]
    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)
