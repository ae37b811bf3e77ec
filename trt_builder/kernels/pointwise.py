"""Sums, gates and conversions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, narrow

_BLOCK = 1024


def add_into(out: Tensor, x: Tensor | None, bias: Tensor | None = None, other_bias: Tensor | None = None) -> Tensor:
    """Add `x` to `out`, and each bias along the last axis."""
    count = out.numel()
    launch(_add, (triton.cdiv(count, _BLOCK),), out, x, bias, other_bias, count, width=out.shape[-1], block=_BLOCK)
    return out


def gate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the first half of the last axis, times the GELU of the second."""
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2, dtype=dtype)
    launch(_gate, (triton.cdiv(out.numel(), _BLOCK),), out, x, out.numel(), width=out.shape[-1], block=_BLOCK)
    return out


def convert_into(out: Tensor, x: Tensor, scale: float) -> Tensor:
    launch(_convert, (triton.cdiv(x.numel(), 4 * _BLOCK),), out, x, x.numel(), scale, block=4 * _BLOCK)
    return out


@triton.jit
def _add(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    other_bias: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(out + at, at < count).to(tl.float32)
    if x is not None:
        total += tl.load(x + at, at < count)
    if bias is not None:
        total += tl.load(bias + at % width)
    if other_bias is not None:
        total += tl.load(other_bias + at % width)
    tl.store(out + at, total, at < count)


@triton.jit
def _gate(out: tl.tensor, x: tl.tensor, count: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    there = x + (at // width).to(tl.int64) * (2 * width) + at % width
    gated = tl.load(there, at < count) * gelu(tl.load(there + width, at < count).to(tl.float32))
    tl.store(out + at, narrow(gated, out.dtype.element_ty), at < count)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Return a GELU that is within 0.00003 of the exact GELU, and cheaper than `erf`."""
    square = tl.minimum(x * x, 49.0)
    return x * logistic(x * (-2.30112134 + square * (-0.10677572 + square * 0.00101426)))


@triton.jit
def logistic(exponent: tl.tensor) -> tl.tensor:
    """Return `1 / (1 + 2**exponent)`. The square of an inverse root takes fewer instructions than a division."""
    root = tl.rsqrt(1 + tl.exp2(exponent))
    return root * root


@triton.jit
def _convert(out: tl.tensor, x: tl.tensor, count: tl.tensor, scale: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, narrow(tl.load(x + at, at < count).to(tl.float32) * scale, out.dtype.element_ty), at < count)
