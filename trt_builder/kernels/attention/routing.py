"""What each block of queries attends to in Sol-Attn: whole blocks, single keys, and one shared term for the rest."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .operands import BLOCK, Sparsity
from .rounding import Rounded, hadamard
from .softmax import LEVELS, LOG2_E, QUERIES, arguments_for, empty_state, step

_LISTED = 1024
_SEARCHES = 8
"""Each looks through a share of the key blocks, and gives one candidate for each of its 64 lanes."""
_SHARES = 4
"""So many programs share the sum over the keys that are left."""


class Routes(NamedTuple):
    """Each starts with the axes (batch, heads, query blocks)."""

    blocks: Tensor
    """The key blocks that are attended to exactly, in order. Entries after `counts` mean nothing."""
    counts: Tensor
    singles: Tensor | None
    """The single keys that are, or -1."""
    rest_weights: Tensor
    """The log to base 2 of the weight of all other keys, as the queries' mean sees them, in one or more shares."""
    rest_values: Tensor
    """The mean value of each share."""


def route(own: Rounded, sparsity: Sparsity) -> Routes:
    assert own.q_means is not None and own.k_means is not None
    size, keys, count = own.k.shape[-1], own.k.shape[2], own.k_means.shape[2]
    q, center = own.q_means * (LOG2_E * size**-0.5), own.k_means.mean(2, keepdim=True)
    spread = (q.square() @ (own.k_means - center).square().mean(2)[..., None] + 1e-6).sqrt()
    scores, at = q @ own.k_means.mT, torch.arange(count, device=q.device)
    forced = (at[:, None] - at).abs() <= 1
    forced[:, slice(*sparsity.sink_blocks)] = forced[slice(*sparsity.sink_q)] = True
    exact = (scores > q @ center.mT + sparsity.tau * spread).logical_or_(forced)
    blocks, counts = torch.empty_like(exact, dtype=torch.int32), q.new_empty(exact.shape[:-1], dtype=torch.int32)
    launch(_list_attended, (counts.numel(),), blocks, counts, exact.view(torch.int8), count, width=_LISTED)
    if sparsity.token_aug:
        return Routes(blocks, counts, *_by_key(own, q, exact, sparsity.token_aug))
    lengths = (keys - BLOCK * at).clamp(max=BLOCK)
    top = scores.masked_fill_(exact, -1e30).amax(-1, keepdim=True)
    shares, values = scores.sub_(top).exp2_(), own.v_sums * (own.v_scales.view(*q.shape[:2], 1, size) / 128)
    total = shares @ lengths.float()[:, None]
    return Routes(blocks, counts, None, top + total.log2(), (shares @ values / total)[..., None, :])


def _by_key(own: Rounded, means: Tensor, exact: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys outside the exact blocks that score highest with each mean, and the term for all others."""
    (batch, heads, count, size), length = means.shape, own.k.shape[2]
    turned = means @ hadamard(size, means.dtype, means.device)
    steps = turned.abs().amax(-1, keepdim=True) / 127 + 1e-30
    q, scales = (turned / steps).round().to(torch.int8), steps * size**-0.5
    grid, (keys, options) = (triton.cdiv(count, QUERIES), batch * heads), arguments_for(own)
    best = means.new_empty(batch, heads, count, _SEARCHES * BLOCK, dtype=torch.int32)
    given: Any = best, q, own.k, own.k_scales, exact.view(torch.int8), count, length
    launch(_search_attended, (_SEARCHES, *grid), *given, size=size, tile=BLOCK, rows=QUERIES, num_stages=3)
    best, lanes = best.view(torch.float32).topk(most, sorted=False)
    block = (best.view(torch.int32) & 0x3FFF).long()
    singles = torch.where(best > -1e38, block * BLOCK + (lanes + 37 * block) % BLOCK, -1)
    taken = exact.long().neg_()  # A bit for each key of a block.
    taken.scatter_add_(-1, singles.clamp(min=0) // BLOCK, (singles >= 0).long() << singles % BLOCK)
    weights, values = means.new_empty(batch, heads, count, _SHARES), means.new_empty(batch, heads, count, _SHARES, size)
    given = weights, values, q, scales, *keys, own.v_scales, taken.view(torch.int32), count, length
    launch(_attend_to_the_rest, (_SHARES, *grid), *given, **options)
    return F.pad(singles.int(), (0, -most % BLOCK), value=-1), weights, values


@triton.jit(do_not_specialize=["count"])
def _list_attended(
    blocks: tl.tensor, counts: tl.tensor, exact: tl.tensor, count: tl.tensor, width: tl.constexpr
) -> None:
    start, listed = tl.program_id(0).to(tl.int64) * count, 0
    for first in range(0, count, width):
        at = first + tl.arange(0, width)
        chosen = tl.load(exact + start + at, at < count, 0).to(tl.int32)
        tl.store(blocks + start + listed + tl.cumsum(chosen) - 1, at, chosen > 0)
        listed += tl.sum(chosen)
    tl.store(counts + tl.program_id(0), listed)


@triton.jit(do_not_specialize=["count", "length"])
def _search_attended(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    exact: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Keep each lane's best score, with its block in the last bits. Blocks are rolled, so frames do not share lanes."""
    search, row, lane = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.arange(0, tile)
    own, channel = tl.program_id(1) * rows + tl.arange(0, rows), tl.arange(0, size)[None, :]
    mean = row * count + tl.minimum(own, count - 1)
    asked, best = tl.load(q + mean[:, None] * size + channel), tl.full((rows, tile), -3e38, tl.float32)
    for at in range(search, count, tl.num_programs(0)):
        key = at * tile + (lane + 37 * at) % tile
        keys = tl.load(k + (row * length + key[:, None]) * size + channel, (key < length)[:, None], 0)
        scores = tl.dot(asked, keys.T, out_dtype=tl.int32).to(tl.float32) * tl.load(k_scales + (row * count + at) * 4)
        marked = (scores.to(tl.int32, bitcast=True) & -0x4000 | at).to(tl.float32, bitcast=True)
        is_open = (tl.load(exact + mean * count + at) == 0)[:, None] & (key < length)[None, :]
        best = tl.where(is_open, tl.maximum(best, marked), best)
    at = (mean[:, None] * tl.num_programs(0) + search) * tile + lane[None, :]
    tl.store(out + at, best.to(tl.int32, bitcast=True), (own < count)[:, None])


@triton.jit(do_not_specialize=["count", "length"])
def _attend_to_the_rest(
    weights: tl.tensor,
    values: tl.tensor,
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tuple,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    v_scales: tl.tensor,
    taken: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    share, shares, row, lane = tl.program_id(0), tl.num_programs(0), tl.program_id(2), tl.arange(0, tile)[None, :]
    own, channel = tl.program_id(1) * rows + tl.arange(0, rows), tl.arange(0, size)[None, :]
    mean = row.to(tl.int64) * count + tl.minimum(own, count - 1)
    asked, scales, state = (
        tl.load(q + mean[:, None] * size + channel),
        tl.load(q_scales + mean),
        empty_state(rows, size),
    )
    for at in range(share, count, shares):
        bits = taken + 2 * (mean * count + at)
        bits = tl.where(lane < 32, tl.load(bits)[:, None], tl.load(bits + 1)[:, None])
        bias = tl.where((bits & (1 << lane % 32) == 0) & (lane < length - at * tile), 0.0, -float("inf"))
        state = step(state, asked, scales, keys, k_tiles, v_tiles, row, length, (at,), bias, tile)
    total, inside = tl.maximum(state[1], 1e-30), own < count
    tl.store(weights + mean * shares + share, state[0] - LEVELS + tl.log2(total), inside)
    result = state[2] / total[:, None] * tl.load(v_scales + row * size + channel)
    tl.store(values + (mean[:, None] * shares + share) * size + channel, result, inside[:, None])
