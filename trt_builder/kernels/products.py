"""Matrix products that PyTorch would split: several of one input, and the gated one of a feed-forward layer."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import launch, narrow, processors, shared_memory
from .pointwise import gelu

# Two programs of this size fit on one processor of a large card, so one computes while the other stores.
_SIDE, _DEPTH_BYTES = 128, 128


def three(x: Tensor, weights: Sequence[Tensor], scale: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return `scale * x @ weight.T` for each of three weights of one shape."""
    flat, width, depth = x.flatten(0, -2), len(weights[0]), _DEPTH_BYTES // x.itemsize
    out = x.new_empty(3, len(flat), width, dtype=dtype)
    grid = triton.cdiv(width, _SIDE), 3, triton.cdiv(len(flat), _SIDE)
    operands = [tiles(tensor, _SIDE, depth) for tensor in (flat, *weights)]
    launch(_three, grid, *operands, tiles(out, 1, _SIDE, _SIDE), flat.shape[1], scale=scale, num_stages=3)
    return out.unflatten(1, x.shape[:-1]).unbind()


def gated(x: Tensor, weight: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Return the first half of `scale * x @ weight.T + bias`, times the GELU of the second, in `x`'s dtype."""
    flat, width, depth = x.flatten(0, -2), len(weight) // 2, _DEPTH_BYTES // x.itemsize
    out = x.new_empty(len(flat), width)
    launch(
        _gated,
        (min(triton.cdiv(len(flat), _SIDE) * triton.cdiv(2 * width, _SIDE), 2 * processors(x.device)),),
        tiles(flat, _SIDE, depth),
        tiles(weight.view(2, width, -1), 2, _SIDE // 2, depth),
        tiles(out, _SIDE, _SIDE // 2),
        bias,
        len(flat),
        width,
        flat.shape[1],
        scale=scale,
        num_stages=3 if shared_memory(x.device) >= 128 << 10 else 2,
    )
    return out.unflatten(0, x.shape[:-1])


def suit(device: torch.device) -> bool:
    """Tell whether a card copies tiles in the background, which these kernels rely on: from compute capability 9."""
    return device.type == "cpu" or torch.cuda.get_device_properties(device.index).major >= 9


def tiles(tensor: Tensor, *shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(shape))


@triton.jit
def corner(
    tile: tl.tensor, height: tl.tensor, width: tl.tensor, down: tl.constexpr, across: tl.constexpr, band: tl.constexpr
) -> tuple:
    """Return a tile's corner. Tiles go down bands, so that neighbours share their operands in the L2 cache."""
    in_band = band * tl.cdiv(width, across)
    top, index = tile // in_band * band, tile % in_band
    high = tl.minimum(tl.cdiv(height, down) - top, band)
    return (top + index % high) * down, index // high * across


@triton.jit
def _three(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    out: tl.tensor,
    inner: tl.tensor,
    scale: tl.constexpr,
) -> None:
    weight = first
    if tl.program_id(1) == 1:
        weight = second
    elif tl.program_id(1) == 2:
        weight = third
    rows: tl.constexpr = x.block_shape[0]
    depth: tl.constexpr = x.block_shape[1]
    columns: tl.constexpr = first.block_shape[0]
    row, column = tl.program_id(2) * rows, tl.program_id(0) * columns
    total = tl.zeros((rows, columns), tl.float32)
    for start in range(0, inner, depth):
        total = tl.dot(x.load([row, start]), weight.load([column, start]).T, total)
    out.store([tl.program_id(1), row, column], (total * scale).to(out.dtype).reshape(1, rows, columns))


@triton.jit(do_not_specialize=["height"])
def _gated(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    scale: tl.constexpr,
) -> None:
    rows: tl.constexpr = x.block_shape[0]
    depth: tl.constexpr = x.block_shape[1]
    columns: tl.constexpr = out.block_shape[1]
    count = tl.cdiv(height, rows) * tl.cdiv(width, columns)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        row, column = corner(tile, height, width, rows, columns, 16)
        total = tl.zeros((rows, 2 * columns), tl.float32)
        for step in range(tl.cdiv(inner, depth)):
            both = weight.load([0, column, step * depth]).reshape(2 * columns, depth)
            total = tl.dot(x.load([row, step * depth]), both.T, total)
        value, gate = total.reshape(rows, 2, columns).permute(0, 2, 1).split()
        at = column + tl.arange(0, columns)
        value = value * scale + tl.load(bias + at, at < width).to(tl.float32)[None, :]
        gate = gate * scale + tl.load(bias + width + at, at < width).to(tl.float32)[None, :]
        out.store([row, column], narrow(value * gelu(gate), out.dtype))
