"""The RMS norm and the rotary embedding of queries or keys, as a kernel and as the start of others."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .operands import Operand, in_rows

_HEADS = 8


class Source(NamedTuple):
    """An `Operand` as a kernel's argument. Strides are those of the batch, the tokens and the heads."""

    x: Tensor
    strides: tuple[int, ...]
    eps: float | None
    factors: Tensor | None
    weight: Tensor | None
    weight_stride: int | None
    table: Tensor | None
    table_strides: tuple[int, int, int | None] | None


def source_of(operand: Operand) -> tuple[Source, dict[str, Any]]:
    """Return the argument that `load_pairs` takes, and its constants."""
    x, size = in_rows(operand.x), operand.x.shape[-1]
    given = operand.factors, operand.weight, operand.table
    factors, weight, table = (each if each is None else each.contiguous() for each in given)
    strides: Any = None
    if table is not None:
        strides = table.stride(0) * (len(table) > 1), table.stride(1), table.stride(2) if table.shape[2] > 1 else None
    weight_stride = size if weight is not None and len(weight) > 1 else None
    source = Source(x, x.stride()[:3], operand.eps, factors, weight, weight_stride, table, strides)
    return source, {
        "size": size,
        "pairs": 0 if table is None else table.shape[3],
        "split": operand.split or not strides,
    }


def finish(operand: Operand, in_place: bool = False) -> Tensor:
    """Do as `Operand.in_pytorch` does."""
    (source, constants), (batch, tokens, heads, _) = source_of(operand), operand.x.shape
    out = source.x if in_place else torch.empty_like(operand.x, memory_format=torch.contiguous_format)
    down = 4 if operand.split else 1
    grid = triton.cdiv(tokens, down) * triton.cdiv(heads, _HEADS), batch
    launch(
        _finish, grid, out, out.stride()[:3], source, tokens, heads, **constants, down=down, across=_HEADS, num_warps=4
    )
    return out


@triton.jit
def channels(size: tl.constexpr, pairs: tl.constexpr, split: tl.constexpr) -> tuple:
    """Return the first and the second channel of each pair. Those that are not rotated are paired too."""
    at = tl.arange(0, size // 2)
    if not split:
        first, second = 2 * at, 2 * at + 1
    elif pairs % 8:
        first, second = tl.where(at < pairs, at, at + pairs), tl.where(at < pairs, at + pairs, at + size // 2)
    else:
        first = tl.max_contiguous(tl.multiple_of(tl.where(at < pairs, at, at + pairs), 8), 8)
        second = tl.max_contiguous(tl.multiple_of(tl.where(at < pairs, at + pairs, at + size // 2), 8), 8)
    return first, second


@triton.jit
def _halves(rows: tl.tensor, inside: tl.tensor, size: tl.constexpr, pairs: tl.constexpr, split: tl.constexpr) -> tuple:
    if split:
        first, second = channels(size, pairs, split)
        a, b = tl.load(rows + first[None, None, :], inside, 0.0), tl.load(rows + second[None, None, :], inside, 0.0)
    else:
        both = tl.load(rows + tl.arange(0, size)[None, None, :], inside, 0.0)
        a, b = both.reshape(both.shape[0], both.shape[1], size // 2, 2).split()
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def load_pairs(
    source: tl.tuple,
    image: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    split: tl.constexpr,
) -> tuple:
    """Return both channels of each pair, as (tokens, heads, pairs) in float32. Past the last token they are 0."""
    image, token, head = image.to(tl.int64), token.to(tl.int64)[:, None, None], head[None, :, None]
    rows = source.x + image * source.strides[0] + token * source.strides[1] + head.to(tl.int64) * source.strides[2]
    a, b = _halves(rows, token < tokens, size, pairs, split)
    if source.eps is not None:
        factors = tl.rsqrt(tl.sum(a * a + b * b, 2, keep_dims=True) / size + source.eps)
        a, b = a * factors, b * factors
    if source.factors is not None:
        factors = tl.load(source.factors + image * tokens + token, token < tokens, 0.0)
        a, b = a * factors, b * factors
    if source.weight is not None:
        row = tl.zeros((1, 1, 1), tl.int32) if source.weight_stride is None else head * source.weight_stride
        of_a, of_b = _halves(source.weight + row, row >= 0, size, pairs, split)
        a, b = a * of_a, b * of_b
    if source.table is not None:
        start, at = (
            source.table + image * source.table_strides[0] + token * source.table_strides[1],
            tl.arange(0, 2 * size),
        )
        if source.table_strides[2] is not None:
            start += head * source.table_strides[2]
        table = tl.load(start + at[None, None, :], (token < tokens) & (at < 4 * pairs)[None, None, :], 0.0)
        with_a, with_b = table.reshape(table.shape[0], table.shape[1], size // 2, 2, 2).split()
        aa, ba = with_a.split()
        ab, bb = with_b.split()
        turns = (tl.arange(0, size // 2) < pairs)[None, None, :]
        a, b = tl.where(turns, aa * a + ab * b, a), tl.where(turns, ba * a + bb * b, b)
    return a, b


@triton.jit(do_not_specialize=["tokens"])
def _finish(
    out: tl.tensor,
    strides: tl.tuple,
    source: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    size: tl.constexpr,
    pairs: tl.constexpr,
    split: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
) -> None:
    image, runs = tl.program_id(1), tl.cdiv(heads, across)
    token = tl.program_id(0) // runs * down + tl.arange(0, down)
    head = tl.program_id(0) % runs * across + tl.arange(0, across)
    a, b = load_pairs(source, image, token, tl.minimum(head, heads - 1), tokens, size, pairs, split)
    tl.debug_barrier()  # `out` may be the source.
    rows = out + (image.to(tl.int64) * strides[0] + token.to(tl.int64) * strides[1])[:, None, None]
    rows += head.to(tl.int64)[None, :, None] * strides[2]
    inside = (token < tokens)[:, None, None] & (head < heads)[None, :, None]
    if split:
        first, second = channels(size, pairs, split)
        tl.store(rows + first[None, None, :], a, inside)
        tl.store(rows + second[None, None, :], b, inside)
    else:
        tl.store(rows + tl.arange(0, size)[None, None, :], tl.join(a, b).reshape(down, across, size), inside)
