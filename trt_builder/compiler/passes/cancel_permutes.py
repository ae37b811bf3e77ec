"""Permutes move down through elementwise operators until they cancel, so that patterns can match across them."""

from typing import Any

from torch import fx

from .rewriting import aten, call_before, is_call, replace, shape_of

_PERMUTE = aten.permute.default


def cancel_permutes(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if is_call(node, aten.div.Tensor, aten.mul.Tensor) and _changes_nothing(node):
            replace(node, node.args[0])
        elif is_call(node, _PERMUTE) and is_call(inner := node.args[0], _PERMUTE):
            node.args = inner.args[0], [_order(inner)[axis] for axis in node.args[1]]
            if node.args[1] == sorted(node.args[1]):
                replace(node, inner.args[0])
        elif is_call(node, aten.silu.default, aten.add.Tensor) and not node.kwargs and _share_a_permute(node.args):
            order, sources = _order(node.args[0]), (each.args[0] for each in node.args)
            moved = call_before(node, node.target, *sources)
            moved.meta["shape"] = [shape_of(node)[order.index(axis)] for axis in range(len(order))]
            replace(node, call_before(node, _PERMUTE, moved, order))


def _changes_nothing(scaling: Any) -> bool:
    x, factor = scaling.args
    return isinstance(factor, int | float) and factor == 1 and x.meta["dtype"] == scaling.meta["dtype"]


def _share_a_permute(operands: Any) -> bool:
    return all(is_call(each, _PERMUTE) and _order(each) == _order(operands[0]) for each in operands)


def _order(permute: Any) -> list[int]:
    return [axis % len(permute.args[1]) for axis in permute.args[1]]
