"""What passes share: finding nodes, and replacing them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.subgraph_rewriter import replace_pattern_with_filters

aten = torch.ops.aten
COPIES = aten.clone.default, aten._to_copy.default, aten.alias.default, aten.detach.default
FP8_ROUNDING = aten.view.default, aten._to_copy.default, aten.div.Tensor, aten.clamp.default, aten._to_copy.default
"""The steps by which `Fp8.linear` rounds its input."""
EXAMPLE, HAS_KERNELS, TIES = "example", "has_kernels", "ties"
"""In a block's `meta`: its symbols' values, whether our kernels can run, and symbols that a pass took for others."""


def calls_of(module: fx.GraphModule, *targets: Any) -> list[Any]:
    return [node for node in module.graph.nodes if node.target in targets]


def is_call(value: Any, *targets: Any) -> bool:
    return isinstance(value, fx.Node) and value.target in targets


def shape_of(node: fx.Node) -> list[Any]:
    """Return a traced node's shape, with its open sizes as sympy expressions."""
    return node.meta["shape"]


def only_reader(node: fx.Node) -> fx.Node | None:
    readers = [user for user in node.users if user.target is not aten.sym_size.int]
    return readers[0] if len(readers) == 1 else None


def uncast(node: Any) -> Any:
    """Return what a value is a copy of, in any dtype."""
    return uncast(node.args[0]) if is_call(node, *COPIES) else node


def call_before(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call that has the type of `node`."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args, kwargs)
    new.meta = dict(node.meta)
    return new


def replace(node: fx.Node, other: Any) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def rewrite(
    module: fx.GraphModule,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    suits: Callable[[dict[str, Any]], bool] = lambda given: True,
) -> None:
    """Replace each match of a pattern whose inner values nothing else reads. `suits` gets its arguments by name."""

    def accepts(match: Any, graph: fx.Graph, traced: fx.Graph) -> bool:
        return suits({node.name: found for node, found in match.nodes_map.items()})

    for match in replace_pattern_with_filters(module, pattern, replacement, [accepts]):
        match.replacements[-1].meta = match.nodes_map[match.anchor].meta
