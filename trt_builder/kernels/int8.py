"""Rotating each row of a product's input, and rounding it to INT8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cuda.rotation_tiles import SQUARE, warps_for
from .int8_operators import ROUNDER
from .launch import launch

_ROUNDER = tl.constexpr(ROUNDER)


def quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return each row in INT8, and its scale. That is not finite if the row is not."""
    rounded, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    padded = max(triton.next_power_of_2(width := x.shape[-1]), SQUARE)
    settings = {"width": width, "group": group, "padded": padded, "num_warps": warps_for(padded)}
    launch(_quantize, (scales.numel(),), x.contiguous(), rounded, scales, **settings)
    return rounded, scales


@triton.jit
def rotate(values: tl.tensor, group: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    # A group of 256 is a square, which is rotated along its rows and down its columns. Inductor gets this source too.
    count: tl.constexpr = values.numel // 256
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    inner = tl.where(i % 4 + j % 4 == 3, -0.5, 0.5)
    four = tl.where(i // 4 == j // 4, inner, 0.0).to(dtype)
    sixteen = tl.where(i // 4 + j // 4 == 3, -0.5 * inner, 0.5 * inner).to(dtype)
    turned = tl.dot(values.to(dtype).reshape(count * 16, 16), sixteen if group > 4 else four)
    if group > 16:
        side_by_side = turned.to(dtype).reshape(count, 16, 16).permute(1, 0, 2).reshape(16, count * 16)
        result = tl.dot(sixteen if group > 64 else four, side_by_side).reshape(16, count, 16).permute(1, 0, 2)
    else:
        result = turned
    return result.reshape(values.shape)


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: tl.constexpr, group: tl.constexpr, padded: tl.constexpr
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    values = tl.load(x + row * width + at, at < width, 0.0)
    values = rotate(values, group, values.dtype) if group > 1 else values.to(tl.float32)
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = bits.to(tl.float32, bitcast=True) / 127 + 1e-30
    tl.store(scales + row, scale)
    rounded = (values * (1 / scale) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(out + row * width + at, rounded, at < width)
