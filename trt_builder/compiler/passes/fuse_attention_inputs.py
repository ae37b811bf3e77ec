"""The RMS norm and the rotary embedding of queries and keys leave their part, and join the attention.

Its tactic then does them in one kernel, or in the one that rounds to 8 bits. Values are read where they lie.
"""

import math
import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ...graph import operators as ops
from ...graph.serialization import is_view
from ...kernels.attention.operands import HEAD_SIZES
from .rewriting import COPIES, HAS_KERNELS, aten, calls_of, is_call, replace, shape_of, uncast

_RESHAPES = aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.select.int
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default
_REPEATS = aten.expand.default, aten.repeat.default


class _View(NamedTuple):
    """A tensor, and the order of its axes in which its elements run as (batch, tokens, heads, size)."""

    node: Any
    order: list[int]

    @property
    def shape(self) -> list[Any]:
        return [shape_of(self.node)[axis] for axis in self.order]


def fuse_attention_inputs(module: fx.GraphModule) -> None:
    for attention in calls_of(module, ops.attention) if module.meta.get(HAS_KERNELS, True) else ():
        with module.graph.inserting_before(attention):
            q, k, v, *rest = attention.args[2]
            size = math.prod(_as_attended(q).shape[2:]) // attention.meta["heads"]
            if size in HEAD_SIZES and any(fused := [_operand(q, size), _operand(k, size)]):
                attention.update_arg(2, [fused[0] or q, fused[1] or k, _uncopied(v, size), *rest])
    for mark in calls_of(module, ops.rotary):
        replace(mark, mark.args[0])
    module.graph.eliminate_dead_code()
    for operand in (each for each in calls_of(module, ops.operand) if len(each.args) > 1):
        operand.args = *operand.args, _is_the_last_reader(operand)


def _is_the_last_reader(operand: Any) -> bool:
    """Tell whether an operand's input is a product, or some columns of one, that nothing reads after its attention."""
    (attention,), piece = operand.users, operand.args[0]
    while is_view(piece.target) and piece.target is not aten.slice.Tensor:
        piece = piece.args[0]
    product, own = _columns(piece)
    if not is_call(product, ops.linear):
        return False
    pieces = [x for user in product.users for x in (user.users if is_call(user, *_SPLITS) else [user])]
    others = (x for x in pieces if _columns(x)[0] is not product or set(_columns(x)[1]) & set(own))
    readers = {reader for each in others for reader in _readers(each)}
    return all(reader is operand or (reader < attention and reader.target is not ops.operand) for reader in readers)


def _columns(piece: Any) -> tuple[Any, range]:
    """Return the tensor that a piece was cut from along its last axis, and where. Any other is the whole of itself."""
    if piece.target is operator.getitem and is_call(split := piece.args[0], *_SPLITS) and len(split.args) == 3:
        whole, axis, start = split.args[0], split.args[2], sum(x[-1] for x in split.meta["shapes"][: piece.args[1]])
    elif piece.target is aten.slice.Tensor and len(piece.args) == 4:
        whole, axis, start = piece.args[:3]
    else:
        whole, axis, start = piece, -1, 0
    width = shape_of(piece)[-1] if piece.meta.get("shape") else None
    is_last = type(width) is int and type(start) is int and start >= 0 and axis in (-1, len(shape_of(whole)) - 1)
    return (whole, range(start, start + width)) if is_last else (piece, range(0))  # type: ignore[operator]


def _readers(node: Any) -> list[fx.Node]:
    """Return the node, or if it is a view, whatever reads that in the end."""
    is_a_view = is_view(node.args[0].target if node.target is operator.getitem else node.target)
    return [reader for user in node.users for reader in _readers(user)] if is_a_view else [node]


def _operand(given: fx.Node, size: int) -> fx.Node | None:
    """Return the `operand` that stands for an attention's queries or keys, if those have been rotated."""
    end, dtype = _source(_as_attended(given)), given.meta["dtype"]
    mark = end.node.args[0][0] if (is_partial := is_call(end.node, aten.cat.default)) else end.node
    if not is_call(mark, ops.rotary) or len(end.order) != 4 or end.order[3] != 3 or end.shape[3] != size:
        return None
    _, x, table, split = mark.args
    x = _cut_in_two(end.node, x) if is_partial else x
    batch, tokens, _, _ = shape = end.shape
    sides = [shape_of(table)[axis] for axis in end.order[:3]] if len(shape_of(table)) == 6 else [0]
    fits = all(side in (1, own) for side, own in zip(sides, shape, strict=False)) and sides[1] == tokens
    if x is None or not fits or x.meta["dtype"] != dtype or _as_attended(given).shape[:2] != [batch, tokens]:
        return None
    source, eps, factors, weight = _rms_norm(_source(_View(x, end.order)), shape, dtype)
    table = _permuted(_View(table, [*end.order, 4, 5]))
    node = given.graph.call_function(ops.operand, (_shaped(source, shape), eps, factors, weight, table, split))
    node.meta = dict(given.meta)
    return node


def _uncopied(v: fx.Node, size: int) -> fx.Node:
    batch, tokens, *rest = (given := _as_attended(v)).shape
    node = v.graph.call_function(
        ops.operand, (_shaped(_source(given), [batch, tokens, math.prod(rest) // size, size]),)
    )
    node.meta = dict(v.meta)
    return node


def _as_attended(given: fx.Node) -> _View:
    return _View(given, [0, 2, 1, 3] if len(shape_of(given)) == 4 else [0, 1, 2])


def _source(view: _View) -> _View:
    """Follow a tensor back through copies and changes of its shape."""
    node, order = view
    if not is_call(node, aten.permute.default, aten.transpose.int, *COPIES, *_RESHAPES, *_REPEATS):
        return view
    inner, axes = node.args[0], list(range(len(order)))
    if inner.meta["dtype"] != node.meta["dtype"] or not _equal(math.prod(shape_of(inner)), math.prod(shape_of(node))):
        return view
    if node.target is aten.transpose.int:
        axes[node.args[1]], axes[node.args[2]] = axes[node.args[2]], axes[node.args[1]]
    elif node.target is aten.permute.default:
        axes = [axis % len(order) for axis in node.args[1]]
    elif shape_of(inner) != shape_of(node):
        long = [axis for axis in order if shape_of(node)[axis] != 1]
        if long == sorted(long):
            return _source(_View(inner, list(range(len(shape_of(inner))))))
        before = [axis for axis, size in enumerate(shape_of(inner)) if size != 1]
        if [shape_of(inner)[axis] for axis in before] != [shape_of(node)[axis] for axis in sorted(long)]:
            return view
        ones = [axis for axis, size in enumerate(shape_of(inner)) if size == 1]
        return _source(_View(inner, [*ones, *(before[sorted(long).index(axis)] for axis in long)]))
    return _source(_View(inner, [axes[axis] for axis in order]))


def _cut_in_two(joined: Any, rotated: Any) -> fx.Node | None:
    """Return the tensor whose first channels were rotated, and then joined with its others."""
    pieces, width = joined.args[0], shape_of(rotated)[3]
    if len(pieces) != 2 or not all(is_call(x, aten.slice.Tensor) and len(x.args) == 4 for x in (rotated, pieces[1])):
        return None
    whole = rotated.args[0]
    is_whole = shape_of(whole) == shape_of(joined) and shape_of(pieces[1])[:3] == shape_of(whole)[:3]
    return whole if is_whole and rotated.args[2] == 0 and pieces[1].args[0:3:2] == (whole, width) else None


def _rms_norm(view: _View, shape: list[Any], dtype: torch.dtype) -> tuple[_View, Any, Any, Any]:
    """Return what goes into a norm, with an `Operand`'s eps, factors and weight. Without one, that is the view."""
    node, weight, width = uncast(view.node), None, view.shape[-1]
    if is_call(node, aten.mul.Tensor) and isinstance(gain := node.args[1], fx.Node) and shape_of(gain) == [width]:
        node, weight = uncast(node.args[0]), gain
    if not (is_call(node, aten.mul.Tensor) and is_call(node.args[1], aten.rsqrt.default)):
        return view, None, None, None
    x, root = node.args
    mean, eps = root.args[0].args if _adds_a_number(root.args[0]) else (root, None)
    last, over_all = len(view.order) - 1, width != shape[3]
    if not (is_call(mean, aten.mean.dim) and is_call(squares := mean.args[0], aten.pow.Tensor_Scalar)):
        return view, None, None, None
    if squares.args != (x, 2) or mean.args[1:] not in (([last], True), ([-1], True)) or view.order[-1] != last:
        return view, None, None, None
    if (x := uncast(x)).meta["dtype"] != dtype or width not in (shape[3], shape[2] * shape[3]):
        return view, None, None, None
    if weight is not None:  # A weight leaves its part as a copy.
        weight = _shaped(_View(_call(aten.clone.default, weight, [width]), [0]), [width // shape[3], shape[3]])
    factors = _shaped(_View(root, view.order), shape[:2]) if over_all else None
    return _source(_View(x, view.order)), None if over_all else eps, factors, weight


def _adds_a_number(node: Any) -> bool:
    adds = is_call(node, aten.add.Scalar, aten.add.Tensor) and len(node.args) == 2 and not node.kwargs
    return adds and isinstance(node.args[1], float)


def _shaped(view: _View, shape: list[Any]) -> fx.Node:
    return _permuted(view) if view.shape == shape else _call(aten.reshape.default, _permuted(view), shape, shape)


def _permuted(view: _View) -> fx.Node:
    is_in_order = view.order == sorted(view.order)
    return view.node if is_in_order else _call(aten.permute.default, view.node, view.shape, view.order)


def _call(target: Any, x: fx.Node, shape: list[Any], *args: Any) -> fx.Node:
    node = x.graph.call_function(target, (x, *args))
    node.meta = {"shape": shape, "dtype": x.meta["dtype"]}
    return node


def _equal(a: Any, b: Any) -> bool:
    return sympy.expand(a - b) == 0
