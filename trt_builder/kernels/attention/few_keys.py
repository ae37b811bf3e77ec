"""Attention over few keys, such as a prompt's. The general kernels are made for many."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch, shared_memory

_ROWS, _FEW_ROWS, _COLUMNS = 64, 16, 32


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    batch, queries, width = q.shape
    keys, size, out = k.shape[1], width // heads, q.new_empty(q.shape)
    lanes = max(16, triton.next_power_of_2(size))
    rows = _FEW_ROWS if lanes > 128 and shared_memory(q.device) < 96 << 10 else _ROWS
    launch(
        _attend,
        (heads, triton.cdiv(queries, rows), batch),
        *(tensor.contiguous() for tensor in (q, k, v)),
        out,
        queries,
        keys,
        width=width,
        size=size,
        lanes=lanes,
        rows=rows,
        columns=_COLUMNS,
        num_stages=1,
    )
    return out


@triton.jit(do_not_specialize=["queries", "keys"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    width: tl.constexpr,
    size: tl.constexpr,
    lanes: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    image, lane = tl.program_id(2), tl.arange(0, lanes)[None, :]
    row, channel = tl.program_id(1) * rows + tl.arange(0, rows)[:, None], tl.program_id(0) * size + lane
    at, inside = (image * queries + row) * width + channel, (row < queries) & (lane < size)
    asked = tl.load(q + at, inside, 0.0)
    top, weight = tl.full((rows, 1), -float("inf"), tl.float32), tl.zeros((rows, 1), tl.float32)
    total = tl.zeros((rows, lanes), tl.float32)
    for start in range(0, keys, columns):
        key = start + tl.arange(0, columns)
        there, present = (image * keys + key[:, None]) * width + channel, (key[:, None] < keys) & (lane < size)
        values = tl.load(v + there, present, 0.0)
        scores = tl.dot(asked, tl.load(k + there, present, 0.0).T) * (1.44269504 * size**-0.5)
        scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shares, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        top, weight = new_top, weight * fade + tl.sum(shares, 1, keep_dims=True)
        total = tl.dot(shares.to(values.dtype), values, total * fade)
    tl.store(out + at, total / weight, inside)
