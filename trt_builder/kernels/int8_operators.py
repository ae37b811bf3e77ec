"""INT8 products as operators in a plan: a whole layer, or our rounding and our product in its place."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from ..core import triton_setup
from ..cuda.epilogues import only_reader
from ..cuda.operators import define

GROUPS = 256, 64, 16, 4
SQUARE = 256
"""So many values are rotated at once."""
ROUNDER = 1.5 * 2**23
"""A sum with this has the nearest integer in its last bits. A conversion would take eight times as long."""
DTYPES = torch.float32, torch.float16, torch.bfloat16
"""In the order of comfy-kitchen's codes."""
_ATEN = torch.ops.aten
_OURS = torch.ops.trt_builder


def _product(*given: Any) -> Tensor:
    from .int8_products import product

    return product(*given)


def _like_product(x: Tensor, rows: Any, weight: Tensor, columns: Any, bias: Any, dtype: Any, *more: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)


define(
    "int8_product(Tensor x, Tensor rows, Tensor weight, Tensor columns, Tensor? bias, ScalarType dtype, "
    "Tensor? gate=None, Tensor? residual=None) -> Tensor",
    _product,
    _like_product,
)


def group_for(width: int) -> int:
    """The largest that divides it, and so spreads an outlier widest."""
    return next(group for group in GROUPS if not width % group)


def warps_for(values: int) -> int:
    """For a kernel that rounds so many at once."""
    return min(max(values // (8 * SQUARE), 1), 16)


@functools.cache
def triton_multiplies_int8(device: torch.device) -> bool:
    return device.type == "cuda" and not triton_setup.problem() and torch.cuda.get_device_capability(device) >= (8, 0)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int) -> Tensor:
    """By comfy-kitchen's operator, where the host has that."""
    library = torch.ops.comfy_kitchen if hasattr(torch.ops.comfy_kitchen, "int8_linear") else _OURS
    rotation = (True, group) if group > 1 else ()
    return library.int8_linear(x.contiguous(), weight, scale, bias, DTYPES.index(x.dtype), *rotation)


def use_own_kernels(module: fx.GraphModule) -> None:
    """Layers that read one tensor share its rounding, which Inductor fuses with whatever computes that tensor."""
    from ..cuda.inductor_rotation import ROTATED, STORED

    graph, rounded = module.graph, {}
    for node in [node for node in graph.nodes if getattr(node.target, "__name__", "") == "int8_linear.default"]:
        given: Any = dict(enumerate(node.args))
        x, group = given[0], given.get(6, 256) if given.get(5) else 1
        x = x.args[0] if x.target is _ATEN.clone.default else x
        with graph.inserting_before(node):
            if (x, group) not in rounded:
                turned = graph.call_function(ROTATED, (x, group)) if group > 1 else x
                rounded[x, group] = [STORED(each).node for each in _rounded(fx.Proxy(turned))]
        node.target = _OURS.int8_product.default
        bias = given[3].args[0] if getattr(given[3], "target", None) is _ATEN._to_copy.default else given[3]
        node.args = *rounded[x, group], given[1], given[2], bias, DTYPES[given[4]]
        _take_in_the_sum(node)
    graph.eliminate_dead_code()
    module.recompile()


def _rounded(rows: Any) -> tuple[Any, Any]:
    """As `kernels.int8.quantize`. The bits of a NaN are the largest of all, so its row's scale is NaN too."""
    convert, bits = torch.ops.prims.convert_element_type.default, _ATEN.view.dtype
    rows = convert(rows, torch.float32)
    largest = _ATEN.amax.default(_ATEN.bitwise_and.Scalar(bits(rows, torch.int32), 0x7FFFFFFF), [-1])
    scales = bits(largest, torch.float32) / 127 + 1e-30
    return convert(bits(rows * _ATEN.unsqueeze.default(1 / scales, -1) + ROUNDER, torch.int32), torch.int8), scales


def _take_in_the_sum(product: Any) -> None:
    """`residual + gate * product`, or the same without a gate, becomes its epilogue."""
    gated, gate = _reader(product, _ATEN.mul.Tensor)
    total, residual = _reader(gated or product, _ATEN.add.Tensor)
    if (both := _reader(product, _ATEN.addcmul.default))[0] and both[0].args[0] is not product:
        total, residual, gate = both
    if total and _is_like(residual, product, ()) and (gate is None or _is_like(gate, product, (-2,))):
        with product.graph.inserting_before(total):
            whole = product.graph.call_function(product.target, (*product.args, gate, residual))
        whole.meta = total.meta
        total.replace_all_uses_with(whole)


def _reader(node: fx.Node, operator: Any) -> tuple[Any, ...]:
    """Its only reader, if that is `operator` and reads it once, and then that reader's other arguments."""
    reader = only_reader(node)
    if reader is None or reader.target is not operator or reader.kwargs or reader.args.count(node) > 1:
        return None, None
    return reader, *(each for each in reader.args if each is not node)


def _is_like(given: Any, product: fx.Node, shared: tuple[int, ...]) -> bool:
    """In dtype and shape, but with one value along the `shared` axes."""
    result, own = product.meta["val"], given.meta["val"] if isinstance(given, fx.Node) else given
    shape = [1 if axis in shared else size for axis, size in enumerate(result.shape, -result.ndim)]
    return isinstance(own, Tensor) and (own.dtype, str(list(own.shape))) == (result.dtype, str(shape))
