"""What follows one of our 8-bit products becomes its epilogue: a gated sum, or an activation and its rounding."""

from typing import Any

import torch
from torch import Tensor, fx

from ...kernels.int8_operators import GELU, PRODUCT, SWIGLU
from .rewriting import FP8_ROUNDING, aten, call_before, calls_of, is_call, only_reader, uncast


def fuse_epilogues(module: fx.GraphModule) -> None:
    for product in calls_of(module, PRODUCT):
        if swiglu := _swiglu_after(product):
            _take_in(product, *_rounding_after(swiglu), activation=SWIGLU)
        elif is_call(gelu := only_reader(product), aten.gelu.default) and (rounded := _rounding_after(gelu))[1]:
            _take_in(product, *rounded, activation=GELU)
        else:
            _take_in_the_sum(product)


def _take_in(
    product: Any, last: fx.Node, out_scale: Any = None, activation: str = "", summed: Any = (None, None)
) -> None:
    """Put one product in the place of all from `product` to `last`."""
    dtype = last.meta["val"].dtype
    whole = call_before(last, PRODUCT, *product.args[:5], dtype, *summed, activation, out_scale)
    if out_scale is not None:  # The rounding has worked on rows.
        whole = call_before(last, aten.view.default, whole, [-1, last.meta["val"].shape[-1]])
    last.replace_all_uses_with(whole)


def _swiglu_after(product: Any) -> Any:
    """Return `silu(first half) * second half` of a product, if nothing else reads that."""
    split, width = only_reader(product), product.meta["val"].shape[-1]
    if split is None or split.target is not aten.split.Tensor or split.args[1:] != (width // 2, -1) or width % 32:
        return None
    halves = {each.args[1]: each for each in split.users}
    result: Any = only_reader(halves[1]) if len(split.users) == 2 else None
    if not is_call(result, aten.mul.Tensor):
        return None
    silu = uncast(result.args[result.args[0] is halves[1]])
    if not (is_call(silu, aten.mul.Tensor) and is_call(silu.args[1], aten.sigmoid.default)):
        return None
    if {uncast(silu.args[0]), uncast(silu.args[1].args[0])} != {halves[0]} or not _ends_in(halves[0], result):
        return None
    return result if result.meta["val"].dtype == product.meta["val"].dtype else None


def _ends_in(node: fx.Node, last: Any, steps: int = 6) -> bool:
    """Tell whether a value is read only on its way to `last`."""
    return node is last or (steps > 0 and bool(node.users) and all(_ends_in(x, last, steps - 1) for x in node.users))


def _rounding_after(activation: Any) -> tuple[fx.Node, Any]:
    """Return the FP8 form of an activation and its scale, if that is all that reads it. Else the activation."""
    node, scale = activation, None
    for target in FP8_ROUNDING:
        reader: Any = only_reader(node)
        if not is_call(reader, target) or reader.args[0] is not node:
            return activation, None
        node, scale = reader, reader.args[1] if target is aten.div.Tensor else scale
    width, result = activation.meta["val"].shape[-1], node.meta["val"]
    suits = result.dtype == torch.float8_e4m3fn and result.ndim == 2 and result.shape[1] == width
    return (node, scale) if suits and isinstance(scale, fx.Node) and not scale.meta["val"].ndim else (activation, None)


def _take_in_the_sum(product: Any) -> None:
    """Make `residual + gate * product`, or the same without a gate, the product's epilogue."""
    gated, gate = _reader(product, aten.mul.Tensor)
    total, residual = _reader(gated or product, aten.add.Tensor)
    if (both := _reader(product, aten.addcmul.default))[0] and both[0].args[0] is not product:
        total, residual, gate = both
    if total and _is_like(residual, product, ()) and (gate is None or _is_like(gate, product, (-2,))):
        _take_in(product, total, summed=(gate, residual))


def _reader(node: fx.Node, operator: Any) -> tuple[Any, ...]:
    """Return a node's only reader, if that is `operator` and reads it once, and that reader's other arguments."""
    reader = only_reader(node)
    if reader is None or reader.target is not operator or reader.kwargs or reader.args.count(node) > 1:
        return None, None
    return reader, *(each for each in reader.args if each is not node)


def _is_like(given: Any, product: fx.Node, shared: tuple[int, ...]) -> bool:
    """Tell whether a value has the product's dtype and shape, but for a length of 1 along the `shared` axes."""
    result, own = product.meta["val"], given.meta["val"] if isinstance(given, fx.Node) else given
    shape = [1 if axis in shared else size for axis, size in enumerate(result.shape, -result.ndim)]
    return isinstance(own, Tensor) and (own.dtype, str(list(own.shape))) == (result.dtype, str(shape))
