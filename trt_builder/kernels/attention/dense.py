"""Attention in INT8 to all keys."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .rounding import Rounded
from .softmax import LOG2_E, QUERIES, arguments_for, empty_state, load_queries, step

_HIDDEN = -30000.0


def attend(own: Rounded) -> Tensor:
    """Return (batch, tokens, heads, size)."""
    (batch, heads, tokens, size), (_, key_heads, length, _) = own.q.shape, own.k.shape
    if (bias := own.mask) is not None:
        bias = bias.float() if bias.is_floating_point() else bias.float().log()
        bias = (bias * LOG2_E).clamp(min=_HIDDEN).expand(batch, length).contiguous()
    (keys, options), out = arguments_for(own), own.q.new_empty(batch, tokens, heads, size, dtype=own.dtype)
    arguments = own.q, own.q_scales, *keys, own.v_scales, bias, LOG2_E * size**-0.5, tokens, length, heads // key_heads
    launch(_attend_int8, (triton.cdiv(tokens, QUERIES), heads, batch), out, *arguments, **options)
    return out


@triton.jit(do_not_specialize=["tokens", "length", "group"])
def _attend_int8(
    out: tl.tensor,
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tuple,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    v_scales: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    group: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    head, heads, image = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    token, channel, row = (
        tl.program_id(0) * rows + tl.arange(0, rows),
        tl.arange(0, size),
        (image * heads + head) // group,
    )
    asked, scales = load_queries(q, q_scales, image * heads + head, token, tokens, size)
    state, scales, whole = empty_state(rows, size), scales * scale, length // tile if bias is None else 0
    for at in tl.range(whole, tl.cdiv(length, tile), num_stages=1 if bias is None else 2):
        key = at * tile + tl.arange(0, tile)
        added = 0.0 if bias is None else tl.load(bias + image * length + key, key < length)
        added = tl.where(key < length, added, -float("inf"))[None, :]
        state = step(state, asked, scales, keys, k_tiles, v_tiles, row, length, (at,), added, tile)
    if bias is None:  # Last, so that nothing of the loop above takes registers here.
        for at in range(whole):
            state = step(state, asked, scales, keys, k_tiles, v_tiles, row, length, (at,), None, tile)
    result = state[2] * (1 / state[1])[:, None] * tl.load(v_scales + row * size + channel)[None, :]
    at = ((image.to(tl.int64) * tokens + token[:, None]) * heads + head) * size + channel[None, :]
    tl.store(out + at, result, (token < tokens)[:, None])
