"""Sol-Attn in INT8: each block of queries attends to the keys that `routing` has chosen for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .operands import BLOCK, Operands, Sparsity, in_rows
from .rounding import rounded
from .routing import route
from .softmax import LEVELS, LOG2_E, arguments_for, empty_state, load_queries, step

_MAX_PAIRS, _MAX_VALUES = 1 << 25, 1 << 27
"""In the heads that are taken at once. Meanwhile a pair of blocks takes 17 bytes, and a value 3."""


def attend(given: Operands, sparsity: Sparsity) -> Tensor:
    """Return (batch, tokens, heads, size). Queries, keys and values must be of one shape."""
    (batch, tokens, heads, size), out = given.v.shape, torch.empty_like(given.v, memory_format=torch.contiguous_format)
    count = triton.cdiv(tokens, BLOCK)
    turns = max(triton.cdiv(batch * heads * count * count, _MAX_PAIRS), triton.cdiv(out.numel(), _MAX_VALUES))
    at_once = triton.cdiv(heads, turns)
    for first in range(0, heads, at_once):
        some, result = given.of_heads(first, at_once), out[:, :, first : first + at_once]
        own, v = rounded(some, with_means=True), in_rows(some.v)
        routes, (keys, options) = route(own, sparsity), arguments_for(own)
        options |= {"singles": 0 if routes.singles is None else routes.singles.shape[-1], "num_stages": 3}
        arguments = own.q, own.q_scales, *keys, own.v_scales, v, v.stride()[:3], routes, LOG2_E * size**-0.5
        shares = routes.rest_weights.shape[-1]
        launch(_attend_sparse, (count, v.shape[2], batch), result, *arguments, tokens, heads, shares=shares, **options)
        del own, routes, keys, arguments
    return out


@triton.jit(do_not_specialize=["tokens", "all_heads"])
def _attend_sparse(
    out: tl.tensor,
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tuple,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    v_scales: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    routes: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    all_heads: tl.tensor,
    shares: tl.constexpr,
    singles: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    count, head, image = tl.num_programs(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    token, channel = tl.program_id(0) * rows + tl.arange(0, rows), tl.arange(0, size)[None, :]
    row = tl.program_id(2) * tl.num_programs(1) + head
    own = row.to(tl.int64) * count + tl.program_id(0)
    asked, scales = load_queries(q, q_scales, row, token, tokens, size)
    state, scales = empty_state(rows, size), scales * scale

    # Two blocks to a step halve the work on its sums. The last block of the list may be a short one.
    blocks, listed = routes.blocks + own * count, tl.load(routes.counts + own)
    paired = (listed - (tl.load(blocks + listed - 1) == tokens // tile)) // 2 * 2
    for at in range(0, paired, 2):
        places = tl.load(blocks + at), tl.load(blocks + at + 1)
        state = step(state, asked, scales, keys, k_tiles, v_tiles, row, tokens, places, None, tile)
    for at in tl.range(paired, listed, num_stages=1):
        place = tl.load(blocks + at)
        bias = tl.where(place * tile + tl.arange(0, tile) < tokens, 0.0, -float("inf"))[None, :]
        state = step(state, asked, scales, keys, k_tiles, v_tiles, row, tokens, (place,), bias, tile)
    top, total, mixed = state[0] - LEVELS, state[1], state[2] * tl.load(v_scales + row * size + channel)

    # Single keys take their values in 16 bits, where each is a row in memory.
    if singles:
        for first in tl.range(0, singles, tile, num_stages=1):
            key = tl.load(routes.singles + own * singles + first + tl.arange(0, tile))
            is_key, key = (key >= 0)[None, :], tl.maximum(key, 0).to(tl.int64)
            k = tl.load(keys.k + (row.to(tl.int64) * tokens + key[:, None]) * size + channel)
            values = tl.load(
                v + image * strides[0] + head.to(tl.int64) * strides[2] + key[:, None] * strides[1] + channel
            )
            scores = tl.dot(asked, k.T, out_dtype=tl.int32).to(tl.float32) * scales[:, None]
            scores *= tl.load(keys.scales + (row * count + key // tile) * 4)[None, :]
            scores = tl.where(is_key, scores, -float("inf"))
            now = tl.maximum(top, tl.max(scores, 1))
            weights, change = tl.exp2(scores - now[:, None]), tl.exp2(top - now)
            top, total = now, total * change + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * change[:, None])

    for share in tl.static_range(shares):
        weight = tl.load(routes.rest_weights + own * shares + share)
        now = tl.maximum(top, weight)
        weights, change = tl.exp2(weight - now), tl.exp2(top - now)
        mean = tl.load(routes.rest_values + (own * shares + share) * size + channel)
        top, total, mixed = now, total * change + weights, mixed * change[:, None] + weights[:, None] * mean
    at = ((image * tokens + token[:, None]) * all_heads + head) * size + channel
    tl.store(out + at, mixed * (1 / total)[:, None], (token < tokens)[:, None])
