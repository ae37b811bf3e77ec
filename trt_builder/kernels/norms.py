"""Layer and group normalisation, with the sums before them and the activation after."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launch import launch, narrow, processors

_ROWS = 32
_MAX_CHUNKS = 256


def layer_norm(
    norm: nn.LayerNorm, x: Tensor, dtype: torch.dtype, add: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `x + add + bias`, and the norm of `x + add` in `dtype`. The first result takes the memory of `add`."""
    width = x.shape[-1]
    out, height, padded = torch.empty_like(x, dtype=dtype), x.numel() // width, triton.next_power_of_2(width)
    rows = max(1, 2048 // padded)
    arguments = x, add, bias, norm.weight, norm.bias, out, height, norm.eps
    launch(_layer_norm, (triton.cdiv(height, rows),), *arguments, width=width, padded=padded, rows=rows, num_warps=2)
    return x if add is None else add, out


def group_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    count: int,
    eps: float,
    silu: bool,
    shift: Tensor | None = None,
    time: Tensor | None = None,
) -> Tensor:
    """Return the norm of `x + shift + time` in `count` groups.

    `shift` has a value for each channel, and `time` for each image and channel.
    """
    batch, channels = len(x), x.shape[-1]
    pixels, size = x[0].numel() // channels, channels // count
    # A program takes whole groups: as many as fill 128 lanes.
    groups = 1
    while 2 * groups * size <= 128 and count % (2 * groups) == 0:
        groups *= 2
    bands = count // groups
    programs = processors(x.device) * (2 if x.numel() < 1 << 23 else 8)
    chunks = 1 if pixels <= 2 * _ROWS else min(_MAX_CHUNKS, max(1, programs // (batch * bands)))
    span = triton.cdiv(triton.cdiv(pixels, chunks), _ROWS) * _ROWS
    chunks = triton.cdiv(pixels, span)
    slots = max(32, triton.next_power_of_2(chunks))
    out, sums = torch.empty_like(x), x.new_empty(batch * count, 2, slots, dtype=torch.float32)
    arguments = x, shift, time, gain, bias, out, sums, pixels, span, eps
    shape = {"channels": channels, "size": size, "groups": groups, "lanes": triton.next_power_of_2(groups * size)}
    for gather, apply in [(True, True)] if chunks == 1 else [(True, False), (False, True)]:
        flags = {"gather": gather, "apply": apply, "silu": silu and apply}
        launch(_group_norm, (bands, chunks, batch), *arguments, **shape, rows=_ROWS, slots=slots, **flags)
    return out


@triton.jit(do_not_specialize=["height"])
def _layer_norm(
    x: tl.tensor,
    add: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * rows + tl.arange(0, rows)[:, None], tl.arange(0, padded)[None, :]
    at, inside = row * width + column, (row < height) & (column < width)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + at, inside, 0.0).to(tl.float32)
        total = values
        if bias is not None:
            total += tl.load(bias + column, column < width).to(tl.float32)
        tl.store(add + at, total, inside)
    centred = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / width + eps)
    normed = normed * tl.load(gain + column, column < width) + tl.load(shift + column, column < width)
    tl.store(out + at, narrow(normed, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["pixels", "span"])
def _group_norm(
    x: tl.tensor,
    bias: tl.tensor,
    time: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    channels: tl.constexpr,
    size: tl.constexpr,
    groups: tl.constexpr,
    lanes: tl.constexpr,
    rows: tl.constexpr,
    slots: tl.constexpr,
    gather: tl.constexpr,
    apply: tl.constexpr,
    silu: tl.constexpr,
) -> None:
    """Normalise some groups. `gather` sums this program's pixels, and `apply` needs the sums of all programs."""
    band, chunk, image = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane, group = tl.arange(0, lanes), tl.arange(0, groups)
    channel, used = band * (groups * size) + lane, lane < groups * size
    member = lane[None, :] // size == group[:, None]
    first, last = chunk * span, tl.minimum(chunk * span + span, pixels)
    at = (image * pixels + tl.arange(0, rows)[:, None]) * channels + channel[None, :]
    sums += (image * (channels // size) + band * groups + group) * (2 * slots)
    offset = tl.zeros((lanes,), tl.float32)
    if bias is not None:
        offset += tl.load(bias + channel, used, 0.0).to(tl.float32)
    if time is not None:
        offset += tl.load(time + image * channels + channel, used, 0.0).to(tl.float32)
    if gather:
        plain, squared = tl.zeros((rows, lanes), tl.float32), tl.zeros((rows, lanes), tl.float32)
        for start in tl.range(first, last, rows, loop_unroll_factor=2):
            inside = (start + tl.arange(0, rows)[:, None] < last) & used[None, :]
            values = tl.where(inside, tl.load(x + at + start * channels, inside) + offset[None, :], 0.0)
            plain += values
            squared += values * values
        total = tl.sum(tl.where(member, tl.sum(plain, 0)[None, :], 0.0), 1)
        squares = tl.sum(tl.where(member, tl.sum(squared, 0)[None, :], 0.0), 1)
    else:
        others = tl.arange(0, slots)[None, :]
        total = tl.sum(tl.load(sums[:, None] + others, others < tl.num_programs(1), 0.0), 1)
        squares = tl.sum(tl.load(sums[:, None] + slots + others, others < tl.num_programs(1), 0.0), 1)
    if apply:
        mean = total / (pixels * size)
        spread = tl.rsqrt(tl.maximum(squares / (pixels * size) - mean * mean, 0.0) + eps)
        factor = tl.sum(tl.where(member, spread[:, None], 0.0), 0) * tl.load(gain + channel, used)
        offset -= tl.sum(tl.where(member, mean[:, None], 0.0), 0)
        offset = offset * factor + tl.load(shift + channel, used)
        for start in tl.range(first, last, rows, loop_unroll_factor=2):
            inside = (start + tl.arange(0, rows)[:, None] < last) & used[None, :]
            values = tl.load(x + at + start * channels, inside) * factor[None, :] + offset[None, :]
            if silu:
                values *= tl.sigmoid(values)
            tl.store(out + at + start * channels, values, inside)
    else:
        tl.store(sums + chunk, total)
        tl.store(sums + slots + chunk, squares)
