"""An INT8 product in two kernels: one rotates and rounds each row of the input, and one multiplies and scales."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, shared_memory

# A program holds so much of a row. It reads a longer one twice, the second time from the cache.
_CHUNK = 4096
_SQUARE = 256


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Those for a few rows, for cards whose processors have 100 kB of shared memory, and for those with more.
FEW_ROWS, USUAL, LARGE = Tile(16, 64, 256, 4, 3), Tile(128, 128, 64, 4, 4), Tile(128, 256, 128, 8, 3)


def quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Each row in INT8, and its scale. That is NaN if the row is not finite."""
    rounded, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(_quantize, (scales.numel(),), x.contiguous(), rounded, scales, **row_settings(x.shape[-1], group))
    return rounded, scales


def row_settings(width: int, group: int) -> dict[str, int]:
    chunk = min(max(triton.next_power_of_2(width), _SQUARE), _CHUNK)
    return {"width": width, "group": group, "chunk": chunk, "num_warps": 4}


def product(
    x: Tensor, rows: Tensor, weight: Tensor, columns: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ weight.T`, scaled by its `rows` and `columns`, plus `bias`. One scale may serve all columns."""
    out, height = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype), rows.numel()
    tile = FEW_ROWS if height <= 2 * FEW_ROWS.rows else _tile_for(x.device)
    grid = (triton.cdiv(height, tile.rows) * triton.cdiv(len(weight), tile.columns),)
    settings = product_settings(len(weight), x.shape[-1], columns.numel() > 1, tile)
    operands = (each if each is None else each.contiguous() for each in (x, rows, weight, columns, bias))
    launch(_product, grid, *operands, out, height, **settings)
    return out


def product_settings(width: int, inner: int, by_column: bool, tile: Tile) -> dict[str, int]:
    sizes = {"width": width, "inner": inner, "by_column": by_column, "down": tile.rows, "across": tile.columns}
    return sizes | {"depth": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}


def _tile_for(device: torch.device) -> Tile:
    return LARGE if shared_memory(device) >= 160 << 10 else USUAL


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


@triton.jit(do_not_specialize=["height"])
def _product(
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.constexpr,
    inner: tl.constexpr,
    by_column: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    # Tiles go down bands of 8, so that those which run together share their operands in the L2 cache.
    in_band: tl.constexpr = 8 * ((width + across - 1) // across)
    top, index = tl.program_id(0) // in_band * 8, tl.program_id(0) % in_band
    band = tl.minimum(tl.cdiv(height, down) - top, 8)
    row, column = (top + index % band) * down + tl.arange(0, down), index // band * across + tl.arange(0, across)
    # Past the end, a tile reads other rows again, and stores nothing.
    read_row, read_column, step = row % height, column % width, tl.arange(0, depth)
    left = x + read_row.to(tl.int64)[:, None] * inner + step[None, :]
    right = weight + read_column[None, :] * inner + step[:, None]
    total = tl.zeros((down, across), tl.int32)
    for start in range(0, inner, depth):
        if inner % depth:
            a, b = tl.load(left, step[None, :] < inner - start, 0), tl.load(right, step[:, None] < inner - start, 0)
        else:
            a, b = tl.load(left), tl.load(right)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
        left, right = left + depth, right + depth
    scale = tl.load(columns + read_column * by_column).to(tl.float32)
    result = total.to(tl.float32) * tl.load(rows + read_row)[:, None] * scale[None, :]
    if bias is not None:
        result += tl.load(bias + read_column).to(tl.float32)[None, :]
    inside = (row < height)[:, None] & (column < width)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * width + column[None, :], result.to(out.dtype.element_ty), inside)
