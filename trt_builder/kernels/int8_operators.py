"""INT8 products as operators in a plan: a whole layer, or our rounding and our product in its place."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..core import triton_setup
from ..cuda.operators import define

GROUPS = 256, 64, 16, 4
ROUNDER = 1.5 * 2**23
"""A sum with this has the nearest integer in its last bits. A conversion would take eight times as long."""
DTYPES = torch.float32, torch.float16, torch.bfloat16
"""In the order of comfy-kitchen's codes."""
GELU, SWIGLU = "gelu", "swiglu"
"""The activations that a product's epilogue has."""
_OURS = torch.ops.trt_builder


def _product(*given: Any) -> Tensor:
    from .int8_products import product

    return product(*given)


def _like_product(x: Tensor, rows: Any, weight: Tensor, columns: Any, bias: Any, dtype: Any, *more: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight) // (2 if more[2:3] == (SWIGLU,) else 1), dtype=dtype)


define(
    "int8_product(Tensor x, Tensor rows, Tensor weight, Tensor columns, Tensor? bias, ScalarType dtype, "
    'Tensor? gate=None, Tensor? residual=None, str activation="", Tensor? out_scale=None) -> Tensor',
    _product,
    _like_product,
)
define("rotated(Tensor x, int group) -> Tensor", None, lambda x, group: x.new_empty(x.shape, dtype=torch.float32))
define("stored(Tensor x) -> Tensor", None, torch.empty_like)
PRODUCT, ROTATED, STORED = _OURS.int8_product.default, _OURS.rotated.default, _OURS.stored.default
"""Without the last, Inductor stores a cheap result once for each operator that reads it."""


def group_for(width: int) -> int:
    """Return the largest group that divides a width, and so spreads an outlier widest."""
    return next(group for group in GROUPS if not width % group)


@functools.cache
def triton_multiplies_int8(device: torch.device) -> bool:
    return device.type == "cuda" and not triton_setup.problem() and torch.cuda.get_device_capability(device) >= (8, 0)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int) -> Tensor:
    """Multiply by comfy-kitchen's operator, where the host has that."""
    library = torch.ops.comfy_kitchen if hasattr(torch.ops.comfy_kitchen, "int8_linear") else _OURS
    rotation = (True, group) if group > 1 else ()
    return library.int8_linear(x.contiguous(), weight, scale, bias, DTYPES.index(x.dtype), *rotation)


def rotation_source() -> str:
    from .int8 import rotate

    return inspect.getsource(rotate.fn)
