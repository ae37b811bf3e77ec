"""Queries, keys and values to INT8, laid out as comfy-kitchen's prequantised attention takes them, and ours too.

Keys are smoothed by taking their mean away, which no softmax notices. Queries and keys then get the same Hadamard
rotation, which spreads outliers and keeps their products.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int8_operators import ROUNDER
from ..launch import launch
from .operands import BLOCK, Operand, Operands, in_rows
from .rope import channels, load_pairs, source_of

_ROUNDER = tl.constexpr(ROUNDER)
_SAMPLED_KEYS, _QUERY_PADDING = 64, 128


class Rounded(NamedTuple):
    q: Tensor
    """(batch, heads, tokens, size), as `k` is."""
    q_scales: Tensor
    """Eight for each 32 queries. Those that are a multiple of 8 apart share one."""
    k: Tensor
    k_scales: Tensor
    """Four equal ones for each tile of keys."""
    v: Tensor
    """(batch * heads * size, keys in whole tiles). Each 16 keys are in the order of `as_multiplied`."""
    v_scales: Tensor
    """One for each row of `v`."""
    v_sums: Tensor
    """(batch, heads, tiles, size): 128 times the sum of each tile of `v`."""
    tile: int
    dtype: torch.dtype
    mask: Tensor | None
    """These two are as in the `Operands`."""
    q_means: Tensor | None
    k_means: Tensor | None
    """For sparse attention: (batch, heads, blocks, size), before the rotation."""


def rounded(given: Operands, with_means: bool = False) -> Rounded:
    """Round all three. The tiles of keys that share a scale are those that comfy-kitchen takes by itself."""
    tile = 2 * BLOCK if given.v.shape[3] == 128 and given.v.shape[1] > 1024 and not with_means else BLOCK
    q, q_scales, q_means = _round_rows(given.q, BLOCK, False, with_means)
    k, k_scales, k_means = _round_rows(given.k, tile, True, with_means)
    (batch, keys, heads, size), tiles = given.v.shape, k_scales.shape[2] // 4
    values, v = in_rows(given.v), k.new_empty(batch * heads * size, tiles * tile)
    v_scales = torch.linalg.vector_norm(values, torch.inf, 1).float().div_(127).add_(1e-30).flatten()
    v_sums = k.new_empty(batch, heads, tiles, size, dtype=torch.int32)
    arguments = v, v_sums, values, values.stride()[:3], v_scales, keys, heads
    launch(_round_values, (tiles * heads, batch), *arguments, size=size, tile=tile, num_warps=tile // 16)
    return Rounded(q, q_scales, k, k_scales, v, v_scales, v_sums, tile, values.dtype, given.mask, q_means, k_means)


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a Hadamard matrix whose rows have random signs, so that no regular input lines up with it."""
    matrix = two = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, two)
    signs = torch.randn(size, 1, generator=torch.Generator().manual_seed(0), device="cpu").sign()
    return (signs * matrix).to(device, dtype)


def _round_rows(operand: Operand, tile: int, are_keys: bool, with_means: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    (source, constants), (batch, tokens, heads, size) = source_of(operand), operand.x.shape
    empty = functools.partial(operand.x.new_empty, dtype=torch.float32)
    tiles = triton.cdiv(tokens, tile) if are_keys else triton.cdiv(tokens, _QUERY_PADDING) * _QUERY_PADDING // tile
    out, scales = (
        empty(batch, heads, tokens, size, dtype=torch.int8),
        empty(batch, heads, tiles * (4 if are_keys else tile // 4)),
    )
    center, means = (
        empty(batch, heads, size) if are_keys else None,
        empty(batch, heads, tiles, size) if with_means else None,
    )
    if are_keys:
        launch(_center, (heads, batch), center, source, tokens, **constants, count=_SAMPLED_KEYS)
    arguments = out, scales, means, source, center, hadamard(size, operand.x.dtype, out.device), tokens, heads
    options = {"num_warps": 8, "maxnreg": 128} if tile > BLOCK else {}  # So that two programs share a processor.
    launch(_round, (tiles * heads, batch), *arguments, **constants, tile=tile, **options)
    return out, scales, means if means is None else means[:, :, : triton.cdiv(tokens, tile)]


@triton.jit
def as_multiplied(tile: tl.tensor) -> tl.tensor:
    """Reorder keys along the last axis, so that each thread holds the scores that it hands to the next product."""
    rows: tl.constexpr = tile.shape[0]
    keys: tl.constexpr = tile.shape[1]
    return tile.reshape(rows, keys // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, keys)


@triton.jit
def nearest_int8(values: tl.tensor, offset: tl.constexpr = 0) -> tl.tensor:
    return (values + (_ROUNDER + offset)).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit(do_not_specialize=["tokens"])
def _center(
    center: tl.tensor,
    source: tl.tuple,
    tokens: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    split: tl.constexpr,
    count: tl.constexpr,
) -> None:
    """Store the mean of a sample of the keys. Steps of the golden ratio follow no grid of the picture's."""
    head, image, turns = tl.program_id(0), tl.program_id(1), tl.arange(0, count) * 0.618034
    token = ((turns - tl.floor(turns)) * tokens).to(tl.int32)
    a, b = load_pairs(source, image, token, head + tl.arange(0, 1), tokens, size, pairs, split)
    first, second = channels(size, pairs, split)
    row = center + (image * tl.num_programs(0) + head) * size
    tl.store(row + first, tl.sum(a.reshape(count, size // 2), 0) / count)
    tl.store(row + second, tl.sum(b.reshape(count, size // 2), 0) / count)


@triton.jit(do_not_specialize=["tokens", "heads"])
def _round(
    out: tl.tensor,
    scales: tl.tensor,
    means: tl.tensor,
    source: tl.tuple,
    center: tl.tensor,
    matrix: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    split: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Norm, embed, rotate and round one tile of one head. Keys come with a `center`, and queries without."""
    at, head, image = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.program_id(1)
    token, channel, row = (
        at * tile + tl.arange(0, tile),
        tl.arange(0, size)[None, :],
        (image * heads + head).to(tl.int64),
    )
    place, inside = row * (tl.num_programs(0) // heads) + at, (token < tokens)[:, None]
    a, b = load_pairs(source, image, token, head + tl.arange(0, 1), tokens, size, pairs, split)
    a, b = a.reshape(tile, size // 2), b.reshape(tile, size // 2)
    first, second = channels(size, pairs, split)
    if center is not None:
        a = tl.where(inside, a - tl.load(center + row * size + first)[None, :], 0.0)
        b = tl.where(inside, b - tl.load(center + row * size + second)[None, :], 0.0)
    if means is not None:
        count = tl.maximum(tl.minimum(tokens - at * tile, tile), 1)
        tl.store(means + place * size + first, tl.sum(a, 0) / count)
        tl.store(means + place * size + second, tl.sum(b, 0) / count)
    turned = tl.dot(a.to(matrix.dtype.element_ty), tl.load(matrix + first[:, None] * size + channel))
    turned = tl.dot(b.to(matrix.dtype.element_ty), tl.load(matrix + second[:, None] * size + channel), turned)
    bits = tl.max(turned.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # A NaN has the largest, and so reaches the scale.
    if center is not None:
        step = tl.max(bits).to(tl.float32, bitcast=True) / 127 + 1e-15
        tl.store(scales + place * 4 + tl.arange(0, 4), step * size**-0.5)
    else:
        steps = tl.max(bits.reshape(tile // 32, 4, 8), 1, keep_dims=True).to(tl.float32, bitcast=True) / 127 + 1e-15
        tl.store(scales + place * (tile // 4) + tl.arange(0, tile // 4), steps.reshape(tile // 4) * size**-0.5)
        step = steps.broadcast_to(tile // 32, 4, 8).reshape(tile, 1)
    tl.store(out + (row * tokens + token[:, None]) * size + channel, nearest_int8(turned * (1 / step)), inside)


@triton.jit(do_not_specialize=["keys", "heads"])
def _round_values(
    out: tl.tensor,
    sums: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    scales: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    at, head, image = tl.program_id(0) // heads, (tl.program_id(0) % heads).to(tl.int64), tl.program_id(1).to(tl.int64)
    key, channel, tiles = at * tile + tl.arange(0, tile), tl.arange(0, size), tl.num_programs(0) // heads
    start, row = v + image * strides[0] + head * strides[2], image * heads + head
    values = tl.load(start + key.to(tl.int64)[:, None] * strides[1] + channel[None, :], (key < keys)[:, None], 0.0)
    result = nearest_int8(values.to(tl.float32) * (1 / tl.load(scales + row * size + channel))[None, :])
    tl.store(sums + (row * tiles + at) * size + channel, 128 * tl.sum(result.to(tl.int32), 0))
    tl.store(out + (row * size + channel[:, None]) * tiles * tile + key[None, :], as_multiplied(result.T))
