"""Neighbourhood attention in a video, as NATTEN defines it: each query attends to a box of keys around itself.

A program takes a small box of queries, and goes through all keys that any of them sees. The mask is three short
rows of bits for each query, one for each axis, so it costs two instructions a score.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch

_QUERIES, _KEYS = (4, 4, 4), (2, 2, 16)
_OPTIONS = {"num_warps": 4, "num_stages": 3}


def attend(q: Tensor, k: Tensor, v: Tensor, window: Sequence[int], scale: float) -> Tensor:
    """All tensors are (batch, frames, height, width, heads, size). At a border, a window moves inwards."""
    batch, *sides, heads, size = q.shape
    if max(window) + max(_QUERIES) - 1 > _KEYS[2] or size not in (16, 32, 64, 128) or scale <= 0:
        raise NotImplementedError("Our kernel takes windows of up to 13, and heads of 16, 32, 64 or 128.")
    boxes, out = math.prod(map(triton.cdiv, sides, _QUERIES)), q.new_empty(q.shape)
    tensors, window = (each.contiguous() for each in (q, k, v)), list(map(min, window, sides))
    constants = {"heads": heads, "size": size, "queries": _QUERIES, "keys": _KEYS}
    launch(
        _attend_nearby,
        (boxes, heads, batch),
        *tensors,
        out,
        *sides,
        *window,
        scale * math.log2(math.e),
        **constants,
        **_OPTIONS,
    )
    return out


@triton.jit
def _places(box: tl.constexpr) -> tuple:
    at = tl.arange(0, box[0] * box[1] * box[2])
    return at // (box[1] * box[2]), at // box[2] % box[1], at % box[2]


@triton.jit
def _along(first: tl.tensor, place: tl.tensor, count: tl.constexpr, side: tl.tensor, window: tl.tensor) -> tuple:
    """Return the first key that `count` queries see, how many they see, and each one's bits for those hidden."""
    low = tl.maximum(tl.minimum(first - window // 2, side - window), 0)
    high = tl.maximum(tl.minimum(first + count - 1 - window // 2, side - window), 0) + window
    own = tl.maximum(tl.minimum(first + place - window // 2, side - window), 0)
    return low, high - low, ~(((1 << window) - 1) << (own - low))


@triton.jit(do_not_specialize=["frames", "height", "width", "window_t", "window_h", "window_w"])
def _attend_nearby(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    window_t: tl.tensor,
    window_h: tl.tensor,
    window_w: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    box, across, down = tl.program_id(0), tl.cdiv(width, queries[2]), tl.cdiv(height, queries[1])
    t, h, w = box // (down * across) * queries[0], box // across % down * queries[1], box % across * queries[2]
    own_t, own_h, own_w = _places(queries)
    key_t, key_h, key_w = _places(keys)
    low_t, seen_t, hidden_t = _along(t, own_t, queries[0], frames, window_t)
    low_h, seen_h, hidden_h = _along(h, own_h, queries[1], height, window_h)
    low_w, _, hidden_w = _along(w, own_w, queries[2], width, window_w)

    start, channel = tl.program_id(2).to(tl.int64) * frames * height * width, tl.arange(0, size)[None, :]
    channel += tl.program_id(1) * size
    inside = ((t + own_t < frames) & (h + own_h < height) & (w + own_w < width))[:, None]
    at = (start + ((t + own_t) * height + h + own_h) * width + w + own_w)[:, None] * (heads * size) + channel
    asked, column = tl.load(q + at, inside, 0.0), tl.minimum(low_w + key_w, width - 1)
    bits = (1 << key_w | 1 << keys[2] + key_h | 1 << keys[2] + keys[1] + key_t)[None, :]
    hidden_w &= (1 << keys[2]) - 1

    top, weight = tl.full((asked.shape[0],), -1e30, tl.float32), tl.zeros((asked.shape[0],), tl.float32)
    total, steps_down = tl.zeros(asked.shape, tl.float32), tl.cdiv(seen_h, keys[1])
    for step in range(tl.cdiv(seen_t, keys[0]) * steps_down):
        later, lower = step // steps_down * keys[0], step % steps_down * keys[1]
        frame, row = tl.minimum(low_t + later + key_t, frames - 1), tl.minimum(low_h + lower + key_h, height - 1)
        there = (start + (frame * height + row) * width + column)[:, None] * (heads * size) + channel
        hidden = hidden_w | (hidden_h >> lower & (1 << keys[1]) - 1) << keys[2] | hidden_t >> later << keys[2] + keys[1]
        scores = tl.where((hidden[:, None] & bits) == 0, tl.dot(asked, tl.load(k + there).T), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade, values = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top), tl.load(v + there)
        top, weight = new_top, weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None])
    tl.store(out + at, total * (1 / weight)[:, None], inside)
