"""Adding a product of low rank to a weight in 8 bits, in place. No wider copy of the weight is written."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

_TILE = {"rows": 64, "columns": 128, "ranks": 32}
# The largest value; and for FP8, the bits of mantissa, and by how much float32's exponent bias is larger.
_FORMS = {torch.int8: (127.0, 0, 0), torch.float8_e4m3fn: (448.0, 3, 120), torch.float8_e5m2: (57344.0, 2, 112)}
DTYPES = tuple(_FORMS)


def merge(weight: Tensor, scale: Tensor | None, up: Tensor, down: Tensor, factor: float, seed: int) -> None:
    """Add `factor * up @ down`, and renew the scale of the layer or of each row.

    The rounding is stochastic: to the nearest step, most of a weak LoRA would be lost.
    """
    (height, width), (top, mantissa, rebias) = weight.shape, _FORMS[weight.dtype]
    grid = triton.cdiv(height, _TILE["rows"]), triton.cdiv(width, _TILE["columns"])
    largest = None if scale is None else scale.new_zeros(scale.numel())
    sizes = height, width, len(down), int(largest is not None and len(largest) > 1), seed & 0x7FFFFFFF
    given = weight.view(torch.int8), scale, largest, up, down, float(factor), *sizes
    for writes in (True,) if scale is None else (False, True):
        launch(_merge, grid, *given, top=top, mantissa=mantissa, rebias=rebias, writes=writes, **_TILE, num_warps=8)
    if scale is not None and largest is not None:
        torch.div(largest, top, out=scale.view(-1))


def compile_for(dtype: torch.dtype, compute: torch.dtype) -> None:
    """Fill Triton's cache for weights in a dtype, of the usual widths."""
    with torch.device("meta"):
        weight, half = torch.empty(64, 64, dtype=dtype), torch.empty(64, 64, dtype=compute)
        merge(weight, torch.empty(1), half, half, 1.0, 0)


@triton.jit(do_not_specialize=("height", "rank", "per_row", "seed"))
def _merge(
    weight: tl.tensor,
    scale: tl.tensor,
    largest: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    factor: tl.float32,
    height: tl.int32,
    width: tl.int32,
    rank: tl.int32,
    per_row: tl.int32,
    seed: tl.int32,
    top: tl.constexpr,
    mantissa: tl.constexpr,
    rebias: tl.constexpr,
    writes: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    ranks: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * rows + tl.arange(0, rows), tl.program_id(1) * columns + tl.arange(0, columns)
    change = tl.zeros((rows, columns), tl.float32)
    for first in range(0, rank, ranks):
        k = first + tl.arange(0, ranks)
        left = tl.load(up + row[:, None] * rank + k[None, :], (row < height)[:, None] & (k < rank)[None, :], 0.0)
        right = tl.load(
            down + k[:, None] * width + column[None, :], (k < rank)[:, None] & (column < width)[None, :], 0.0
        )
        change = tl.dot(left, right, change)
    at, inside = row[:, None] * width + column[None, :], (row < height)[:, None] & (column < width)[None, :]
    values = _decoded(tl.load(weight + at, inside, 0), mantissa, rebias)
    if scale is not None:
        values *= tl.load(scale + row * per_row, row < height, 0.0)[:, None]
    values += factor * change
    if writes:
        if scale is not None:
            values *= top / (tl.load(largest + row * per_row, row < height, 1.0)[:, None] + 1e-30)
        values = tl.clamp(values, -top, top, propagate_nan=tl.PropagateNan.ALL)
        tl.store(weight + at, _encoded(values, _noise(at, seed), mantissa, rebias), inside)
    else:
        # Compared as integers, a NaN is the largest.
        bits, slots = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), largest.to(tl.pointer_type(tl.int32))
        if per_row:
            tl.atomic_max(slots + row, bits, row < height, sem="relaxed")
        else:
            tl.atomic_max(slots, tl.max(bits), sem="relaxed")


@triton.jit
def _noise(at: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Return 32 bits for each place, by multiplying and folding. Philox would take longer than all the rest."""
    bits = (at.to(tl.uint32) + seed.to(tl.uint32)) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    return (bits ^ (bits >> 13)) * 0x5BD1E995


@triton.jit
def _decoded(stored: tl.tensor, mantissa: tl.constexpr, rebias: tl.constexpr) -> tl.tensor:
    """FP8 goes by its bits, which also cards without FP8 can do."""
    if mantissa:
        size = ((stored.to(tl.int32) & 0x7F) << (23 - mantissa)).to(tl.float32, bitcast=True) * 2.0**rebias
        values = tl.where(stored < 0, -size, size)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _encoded(values: tl.tensor, noise: tl.tensor, mantissa: tl.constexpr, rebias: tl.constexpr) -> tl.tensor:
    if mantissa:
        bits = (tl.abs(values) * 2.0 ** (-rebias)).to(tl.int32, bitcast=True)
        size = tl.where(values != values, 0x7F, (bits + (noise >> (9 + mantissa)).to(tl.int32)) >> (23 - mantissa))
        stored = size | tl.where(values < 0, 0x80, 0)
    else:
        stored = tl.floor(values + (noise >> 16).to(tl.float32) / 65536).to(tl.int32)
    return stored.to(tl.int8)
