"""One step of online softmax with both products in INT8, which the dense and the sparse kernel share.

Probabilities are rounded to 8 bits against the largest of their own step. Triton multiplies only signed bytes, so
they go in less 128, and the sum starts from 128 times that of the values. With 7 bits, trained models' errors double.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import shared_memory
from ..products import tiles
from .rounding import Rounded, as_multiplied, nearest_int8

LOG2_E = 1.4426950408889634
QUERIES = 64
"""To a program."""
LEVELS = tl.constexpr(7.98)
"""The log of the largest rounded probability. Rounding in the exponent must not take that past 255."""
_FLOOR = tl.constexpr(40.0)
"""Scores so far below the log of the sum add nothing to it. Following them further down would overflow it."""


class Keys(NamedTuple):
    """The rounded keys and values as a kernel's argument."""

    k: Tensor
    scales: Tensor
    v: Tensor
    sums: Tensor


def arguments_for(given: Rounded) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the `Keys` and their two tensor descriptors, and the constants and options of a kernel on this card."""
    size, keys = given.k.shape[-1], Keys(given.k, given.k_scales, given.v, given.v_sums)
    options = {"size": size, "tile": given.tile, "rows": QUERIES, "num_warps": 4, "num_stages": 2}
    if shared_memory(given.k.device) < 200 << 10:
        return (keys, None, None), options
    # With so few registers three programs share a processor, and one's products hide the others' exponentials.
    return (keys, tiles(given.k.view(-1, size), given.tile, size), tiles(given.v, size, given.tile)), options | {
        "maxnreg": 168
    }


@triton.jit
def load_queries(
    q: tl.tensor, scales: tl.tensor, row: tl.tensor, at: tl.tensor, tokens: tl.tensor, size: tl.constexpr
) -> tuple:
    """Return the queries `at` some places in one head, and their scales."""
    at = tl.minimum(at, tokens - 1)
    rounded = tl.load(q + (row.to(tl.int64) * tokens + at[:, None]) * size + tl.arange(0, size)[None, :])
    return rounded, tl.load(scales + row * tl.cdiv(tokens, 128) * 32 + at // 32 * 8 + at % 8)


@triton.jit
def empty_state(rows: tl.constexpr, size: tl.constexpr) -> tuple:
    """Return the score that the sums are relative to, and the sums of the weights and of the weighted values."""
    return tl.full((rows,), -1e30, tl.float32), tl.zeros((rows,), tl.float32), tl.zeros((rows, size), tl.float32)


@triton.jit
def step(
    state: tl.tuple,
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tuple,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    row: tl.tensor,
    length: tl.tensor,
    places: tl.tuple,
    bias: tl.tensor,
    tile: tl.constexpr,
) -> tuple:
    """Attend to the tiles of one head's keys at one or two `places`. Without a `bias` they must be whole."""
    rows: tl.constexpr = q.shape[0]
    size: tl.constexpr = q.shape[1]
    before, total, mixed = state
    key, channel, wide_row, count = tl.arange(0, tile), tl.arange(0, size), row.to(tl.int64), tl.cdiv(length, tile)
    scores, best = (), tl.full((rows,), -float("inf"), tl.float32)
    for each in tl.static_range(len(places)):
        if k_tiles is not None:
            k = k_tiles.load([row * length + places[each] * tile, 0])
        else:
            at = keys.k + (wide_row * length + places[each] * tile) * size + (key[:, None] * size + channel[None, :])
            k = tl.load(at) if bias is None else tl.load(at, (key < length - places[each] * tile)[:, None], 0)
        products = tl.dot(q, k.T, out_dtype=tl.int32)
        scale = q_scales * tl.load(keys.scales + (row * count + places[each]) * 4)
        if bias is None:
            scores += (products.to(tl.float32) * scale[:, None],)  # type: ignore[assignment]
            best = tl.maximum(best, tl.max(products, 1).to(tl.float32) * scale, tl.PropagateNan.ALL)
        else:
            scores += (products.to(tl.float32) * scale[:, None] + bias,)  # type: ignore[assignment]
            best = tl.maximum(best, tl.max(scores[each], 1) + 0 * scale, tl.PropagateNan.ALL)
    exponent = (total.to(tl.int32, bitcast=True) >> 23).to(tl.float32) - 127
    now = tl.maximum(best, before + exponent - _FLOOR, tl.PropagateNan.ALL)
    shares = ()
    for each in tl.static_range(len(places)):
        shares += (as_multiplied(nearest_int8(tl.exp2(scores[each] - (now - LEVELS)[:, None]), -128)),)  # type: ignore[assignment]
    sums = tl.load(keys.sums + (wide_row * count + places[0]) * size + channel)
    for each in tl.static_range(1, len(places)):
        sums += tl.load(keys.sums + (wide_row * count + places[each]) * size + channel)
    added, change = sums[None, :].broadcast_to(rows, size), tl.exp2(before - now)
    for each in tl.static_range(len(places)):
        if v_tiles is not None:
            v = v_tiles.load([row * size, places[each] * tile])
        else:
            at = keys.v + (wide_row * size * count + places[each]) * tile
            v = tl.load(at + (channel[:, None] * count * tile + key[None, :]))
        added = tl.dot(shares[each], v.T, added, out_dtype=tl.int32)
    # Only now, with the registers of `added` free. A product with ones is cheaper than a sum.
    mixed, weights = mixed * change[:, None] + added.to(tl.float32), tl.zeros((rows, 16), tl.int32)
    for each in tl.static_range(len(places)):
        weights = tl.dot(shares[each], tl.full((tile, 16), 1, tl.int8), weights, out_dtype=tl.int32)
    return now, total * change + (tl.max(weights, 1) + 128 * tile * len(places)).to(tl.float32), mixed
