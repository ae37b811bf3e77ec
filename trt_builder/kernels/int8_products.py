"""The product of rows and weights in INT8 or FP8, with its scales and its epilogue, and the choice of its tiles."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import products
from .int8_operators import SWIGLU
from .launch import launch, narrow, processors, shared_memory
from .pointwise import gelu, logistic
from .products import corner


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    resident: int = 0
    """So many programs stay on each processor, and copy tiles in the background. With 0, each tile has its own."""
    pieces: int = 2
    """A resident tile is stored in 2 or 4. With a sum in its epilogue, two programs fit only with 4."""
    sums_apart: bool = False
    """A second kernel gates and adds. In the epilogue that takes shared memory, so fewer programs may fit."""


FEW_ROWS = Tile(16, 64, 256, 4, 3)
# For processors with 100 kB of shared memory, and for those with more.
USUAL = Tile(128, 128, 64, 4, 4), Tile(128, 256, 64, 8, 3), Tile(256, 128, 64, 8, 3), Tile(64, 128, 128, 4, 3)
LARGE = Tile(128, 128, 128, 4, 3), Tile(128, 256, 128, 8, 3), Tile(64, 128, 128, 4, 3)
USUAL_RESIDENT = (Tile(128, 128, 64, 4, 4, 1),)
TWO_RESIDENT = Tile(128, 128, 128, 4, 3, 2), Tile(128, 128, 128, 4, 3, 2, 4)
LARGE_RESIDENT = Tile(128, 256, 128, 8, 3, 1), Tile(256, 128, 128, 8, 3, 1), *TWO_RESIDENT
# A prompt and an image often meet weights of one shape, and want other tiles.
_LONG = 1024

Pick = Callable[[str, list[Tile], Callable[[Tile], Any]], Tile]
"""From a name for the weight's shape and then the rows, the tiles that suit, and a function that runs one of them."""
_pick: ContextVar[Pick] = ContextVar("pick", default=lambda shape, tiles, run: tiles[0])


@contextmanager
def picking(pick: Pick) -> Iterator[None]:
    token = _pick.set(pick)
    try:
        yield
    finally:
        _pick.reset(token)


def product(
    x: Tensor,
    rows: Tensor,
    weight: Tensor,
    columns: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "",
    out_scale: Tensor | None = None,
) -> Tensor:
    """Return `x @ weight.T`, scaled by its `rows` and `columns`, plus `bias`, times `gate`, plus `residual`.

    One scale may serve all rows, or all columns. Each row of `gate` serves an equal run of the result's.
    In place of the last two there may be an `activation`, whose result is divided by `out_scale`.
    """
    width, inner, height = len(weight) // (2 if activation == SWIGLU else 1), x.shape[-1], x.shape[:-1].numel()
    out = x.new_empty(height, width, dtype=dtype)
    operands = x.flatten(0, -2), rows, weight, columns, bias, activation, out_scale, gate, residual
    run = functools.partial(_run, [each.contiguous() if isinstance(each, Tensor) else each for each in operands], out)
    if height <= 2 * FEW_ROWS.rows:
        run(FEW_ROWS)
    else:
        tiles = _tiles_for(x.device, not (width % 16 or inner % 16), sums := residual is not None)
        apart = [tile._replace(sums_apart=True) for tile in tiles if sums]
        shape = f"{width}x{inner}{'+' * sums}{activation} {'short' if height < _LONG else 'long'}"
        run(_pick.get()(shape, tiles + apart, run))
    return out.view(*x.shape[:-1], width)


@functools.cache
def _tiles_for(device: torch.device, aligned: bool, sums: bool = False) -> list[Tile]:
    """Return the tiles that suit a card. The first usually wins, and serves until the tuner has chosen."""
    plain, resident = (LARGE, LARGE_RESIDENT) if shared_memory(device) >= 200 << 10 else (USUAL, USUAL_RESIDENT)
    tiles = [*plain, *(resident if aligned and products.suit(device) else ())]
    return sorted(tiles, key=lambda tile: tile != TWO_RESIDENT[sums])


def _run(operands: list[Any], out: Any, tile: Tile) -> None:
    x, rows, weight, columns, bias, activation, out_scale, gate, residual = operands
    (height, width), inner = out.shape, x.shape[1]
    halves = len(weight) // width
    count = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns // halves)
    gates = 1 if gate is None else gate.numel() // width
    if residual is not None and (tile.sums_apart or 1 < gates > height // tile.rows):
        _run([*operands[:-2], None, None], out, tile)
        out, residual = out.view(gates, -1, width), residual.view(gates, -1, width)
        if gate is None:
            out.add_(residual)
        else:
            torch.addcmul(residual, out, gate.view(gates, 1, width), out=out)
        return
    settings = {
        "row_scales": rows.numel() > 1,
        "by_column": columns.numel() > 1,
        "by_row": gates > 1,
        "activation": activation,
    }
    settings |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.resident:
        kernel, count = _resident_product, min(count, tile.resident * processors(x.device))
        x, sides = products.tiles(x, tile.rows, tile.depth), (tile.columns // halves, tile.depth)
        weight = products.tiles(weight, *sides) if halves == 1 else products.tiles(weight.view(2, width, -1), 2, *sides)
        out = products.tiles(out, tile.rows, tile.columns // tile.pieces)
    else:
        kernel = _product
        settings |= {"down": tile.rows, "across": tile.columns, "depth": tile.depth, "ragged": inner % tile.depth > 0}
    sizes = height, width, inner, height // gates
    launch(kernel, (count,), x, rows, weight, columns, bias, out_scale, gate, residual, out, *sizes, **settings)


@triton.jit
def _halves(tile: tl.tensor) -> tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _across(values: tl.tensor, at: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load values along a tile's columns. A mask, unlike a bound on `at`, lets neighbours be loaded together."""
    return tl.load(values + at, at < width, 0.0).to(tl.float32)[None, :]


@triton.jit
def _scaled(
    total: tl.tensor,
    of_rows: tl.tensor,
    at: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    by_column: tl.constexpr,
) -> tl.tensor:
    scales = _across(columns, at, width) if by_column else tl.load(columns).to(tl.float32)
    result = total.to(tl.float32) * (of_rows * scales)
    if bias is not None:
        result += _across(bias, at, width)
    return result


@triton.jit
def _epilogue(
    totals: tl.tuple,
    of_rows: tl.tensor,
    top: tl.tensor,
    at: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    out_scale: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    sizes: tl.tuple,
    by_column: tl.constexpr,
    by_row: tl.constexpr,
    activation: tl.constexpr,
) -> tl.tensor:
    """Finish a tile, from its sums in each half of a SwiGLU's weight. It meets two rows of the gate at most."""
    height, width, run = sizes
    result = _scaled(totals[0], of_rows, at, columns, bias, width, by_column)
    if activation == "swiglu":
        values = _scaled(totals[1], of_rows, at + width, columns, bias, 2 * width, by_column)
        result = values * result * logistic(-1.44269504 * result)
    if activation == "gelu":
        result = gelu(result)
    if out_scale is not None:
        result *= 1 / tl.load(out_scale)
    if gate is not None:
        gates = _across(gate + top // run * width, at, width)
        if by_row:
            end = tl.minimum(top // run * run + run, height - 1)
            later = _across(gate + end // run * width, at, width)
            gates = tl.where(top + tl.arange(0, result.shape[0])[:, None] < end, gates, later)
        result *= gates
    if residual is not None:
        down = tl.arange(0, result.shape[0])[:, None]
        inside = (top + down < height) & (at < width)[None, :]
        result += tl.load(residual + top.to(tl.int64) * width + (down * width + at[None, :]), inside).to(tl.float32)
    return result


@triton.jit(do_not_specialize=["height", "run"])
def _product(
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    out_scale: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    run: tl.tensor,
    row_scales: tl.constexpr,
    by_column: tl.constexpr,
    by_row: tl.constexpr,
    activation: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
    depth: tl.constexpr,
    ragged: tl.constexpr,
) -> None:
    sums: tl.constexpr = tl.int32 if x.dtype.element_ty.is_int() else tl.float32
    results: tl.constexpr = across // 2 if activation == "swiglu" else across
    top, first = corner(tl.program_id(0), height, width, down, results, 8)
    row, column, lane = top + tl.arange(0, down), first + tl.arange(0, results), tl.arange(0, across)
    # Past the end, a tile reads other rows again, and stores nothing.
    read_row, read_column, step = (
        row % height,
        (first + lane % results) % width + lane // results * width,
        tl.arange(0, depth),
    )
    left = x + read_row.to(tl.int64)[:, None] * inner + step[None, :]
    right = weight + read_column[None, :] * inner + step[:, None]
    total = tl.zeros((down, across), sums)
    for start in range(0, inner, depth):
        if ragged:
            a, b = tl.load(left, step[None, :] < inner - start, 0.0), tl.load(right, step[:, None] < inner - start, 0.0)
        else:
            a, b = tl.load(left), tl.load(right)
        total = tl.dot(a, b, total, out_dtype=sums)
        left, right = left + depth, right + depth
    of_rows, sizes = tl.load(rows + read_row)[:, None] if row_scales else tl.load(rows), (height, width, run)
    totals = _halves(total) if activation == "swiglu" else (total,)
    result = _epilogue(
        totals, of_rows, top, column, columns, bias, out_scale, gate, residual, sizes, by_column, by_row, activation
    )
    at = row.to(tl.int64)[:, None] * width + column[None, :]
    inside = (row < height)[:, None] & (column < width)[None, :]
    tl.store(out + at, narrow(result, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["height", "run"])
def _resident_product(
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    out_scale: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    run: tl.tensor,
    row_scales: tl.constexpr,
    by_column: tl.constexpr,
    by_row: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    down: tl.constexpr = x.block_shape[0]
    depth: tl.constexpr = x.block_shape[1]
    results: tl.constexpr = weight.block_shape[len(weight.block_shape) - 2]
    across: tl.constexpr = 2 * results if activation == "swiglu" else results
    stored: tl.constexpr = out.block_shape[1]
    sums: tl.constexpr = tl.int32 if x.dtype.is_int() else tl.float32
    count = tl.cdiv(height, down) * tl.cdiv(width, results)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        top, first = corner(tile, height, width, down, results, 8)
        total = tl.zeros((down, across), sums)
        for step in range(tl.cdiv(inner, depth)):
            a = x.load([top, step * depth])
            if activation == "swiglu":
                b = weight.load([0, first, step * depth]).reshape(across, depth)
            else:
                b = weight.load([first, step * depth])
            total = tl.dot(a, b.T, total, out_dtype=sums)
        halves = _halves(total)
        pieces = _halves(halves[0]) + _halves(halves[1]) if stored < across // 2 else halves
        row, sizes = top + tl.arange(0, down), (height, width, run)
        of_rows = tl.load(rows + row, row < height, 0.0)[:, None] if row_scales else tl.load(rows)
        for piece in tl.static_range(results // stored):
            start, totals = first + piece * stored, (pieces[piece], pieces[piece + (across - results) // stored])
            at = start + tl.arange(0, stored)
            result = _epilogue(
                totals, of_rows, top, at, columns, bias, out_scale, gate, residual, sizes, by_column, by_row, activation
            )
            out.store([top, start], narrow(result, out.dtype))
