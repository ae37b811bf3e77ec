"""Rotating each row of a product's input, and rounding it to INT8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

# A program holds so much of a row. It reads a longer one twice, the second time from the cache.
_CHUNK = 4096
_SQUARE = 256


def quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Each row in INT8, and its scale. That is NaN if the row is not finite."""
    rounded, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    chunk = min(max(triton.next_power_of_2(width := x.shape[-1]), _SQUARE), _CHUNK)
    launch(_quantize, (scales.numel(),), x.contiguous(), rounded, scales, width=width, group=group, chunk=chunk)
    return rounded, scales


@triton.jit
def _hadamard(side: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A matrix of 16 by 16 that rotates groups of `side`, which is 4 or 16."""
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    inner = tl.where(i % 4 + j % 4 == 3, -0.5, 0.5)
    outer = tl.where(i // 4 + j // 4 == 3, -0.5, 0.5) if side == 16 else tl.where(i // 4 == j // 4, 1.0, 0.0)
    return (inner * outer).to(dtype)


@triton.jit
def _transposed(squares: tl.tensor) -> tl.tensor:
    height: tl.constexpr = squares.shape[0]
    return squares.reshape(height // 16, 16, 16).permute(0, 2, 1).reshape(height, 16)


@triton.jit
def _rotated(x: tl.tensor, at: tl.tensor, width: tl.constexpr, group: tl.constexpr) -> tl.tensor:
    """A group of 256 is a square, rotated along its rows and then its columns. It is left transposed."""
    dtype: tl.constexpr = x.dtype.element_ty
    values = tl.load(x + at, at < width, 0.0)
    if group > 1:
        values = tl.dot(values, _hadamard(16 if group > 4 else 4, dtype))
    if group > 16:
        values = tl.dot(_transposed(values.to(dtype)), _hadamard(group // 16, dtype))
    return values.to(tl.float32)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(values == values, tl.abs(values), float("inf")))


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: tl.constexpr, group: tl.constexpr, chunk: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x, out = x + row * width, out + row * width
    at = tl.arange(0, chunk // 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = _rotated(x, at, width, group)
    largest = tl.maximum(_largest(values), 1e-30)
    for start in tl.static_range(chunk, width, chunk):
        largest = tl.maximum(largest, _largest(_rotated(x, start + at, width, group)))
    tl.store(scales + row, tl.where(largest < float("inf"), largest / 127, float("nan")))
    for start in tl.static_range(0, width, chunk):
        if start:
            values = _rotated(x, start + at, width, group)
        rounded = tl.floor(values * (127 / largest) + 0.5).to(tl.int8)
        tl.store(out + start + at, _transposed(rounded) if group > 16 else rounded, start + at < width)
