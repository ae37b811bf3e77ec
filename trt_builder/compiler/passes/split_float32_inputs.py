"""A float32 input of a narrower weight becomes the sum of two 16-bit ones, which tensor cores multiply.

ComfyUI's text encoders compute so. It widens each weight at each use, and multiplies without tensor cores.
"""

from typing import Any

import torch
from torch import fx

from ...cuda.split_products import WIDE_PRODUCT
from .rewriting import aten, calls_of, is_call, replace

# The bits of a float32 that each holds. A cast there and back would do, but Inductor leaves such pairs out.
_HIGH_BITS = {torch.bfloat16: -1 << 16, torch.float16: -1 << 13}
_ROW_MAXIMUM = 2.0**14


def split_float32_inputs(module: fx.GraphModule) -> None:
    split, tracer = dict[Any, Any](), fx.proxy.GraphAppendingTracer(module.graph)
    for product in calls_of(module, aten.mm.default, aten.addmm.default) if hasattr(aten.mm, "dtype") else ():
        *bias, x, transposed = product.args
        result = product.meta["val"]
        if result.dtype != torch.float32 or not result.is_cuda or product.kwargs or not (found := _stored(transposed)):
            continue
        with module.graph.inserting_before(product):
            dtype = torch.bfloat16 if found[0].meta["val"].dtype == torch.bfloat16 else torch.float16
            weight, *scales = (fx.Proxy(node, tracer) for node in found)
            key = x.args[0] if is_call(x, aten.view.default) else x, dtype
            halves, rows = split[key] = split.get(key) or _halves(fx.Proxy(x, tracer), dtype)
            total = aten.sum.dim_IntList(WIDE_PRODUCT(halves, _cast(weight, dtype)), [0])
            for factor in (*rows, *(aten.view.default(scale, [-1]) for scale in scales)):
                total = aten.mul.Tensor(total, factor)
            total = aten.add.Tensor(total, fx.Proxy(bias[0], tracer)) if bias else total
        total.node.meta = product.meta
        replace(product, total.node)


def _stored(transposed: fx.Node) -> list[Any]:
    """Return the narrow weight that a product's matrix was widened from, and its scale if it has one."""
    if not is_call(transposed, aten.t.default, aten.permute.default):
        return []
    wide: Any = transposed.args[0]
    wide, *scales = wide.args if is_call(wide, aten.mul.Tensor) else (wide,)
    by_row = all(isinstance(x, fx.Node) and x.meta["val"].shape[-1:] in ((), (1,)) for x in scales)
    is_narrow = is_call(wide, aten._to_copy.default) and wide.args[0].meta["val"].dtype.itemsize <= 2
    return [wide.args[0], *scales] if by_row and is_narrow and wide.args[0].op == "placeholder" else []


def _halves(x: Any, dtype: torch.dtype) -> tuple[Any, list[Any]]:
    """Return the high and low bits, stacked. For float16 each row is first scaled into range, by the second result."""
    rows = []
    if dtype == torch.float16:
        largest = aten.clamp_min.default(aten.amax.default(aten.abs.default(x), [-1], True), 1e-30)
        rows = [aten.div.Tensor(largest, _ROW_MAXIMUM)]
        x = aten.div.Tensor(x, rows[0])
    high = aten.view.dtype(aten.bitwise_and.Scalar(aten.view.dtype(x, torch.int32), _HIGH_BITS[dtype]), torch.float32)
    return _cast(aten.stack.default([high, aten.sub.Tensor(x, high)]), dtype), rows


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return aten.to.dtype(x, dtype)
