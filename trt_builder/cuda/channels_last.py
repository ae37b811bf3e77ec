"""Convolutions, and what prepares their inputs, with the channels last in memory whatever the code around them says."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .operators import define


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.ndim), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def dense(x: Tensor) -> Tensor:
    """In a trace, this fixes the order in memory."""
    return x.clone(memory_format=torch.contiguous_format)


def convolve(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    """All three have their channels last. An export, which is on the meta device, gets PyTorch's own operator."""
    return (_plainly if x.device.type == "meta" else torch.ops.trt_builder.convolve)(x, weight, *settings)


class ChannelsLast(TorchFunctionMode):
    """For a trace of code that has its channels first. Its tensors become views of others that have them last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _OWN.get(func, func)(*args, **(kwargs or {}))


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """The bias is added apart, where it fuses with what follows."""
    operands = (dense(channels_last(each)) for each in (x, weight))
    result = torch.ops.trt_builder.convolve(*operands, stride, padding, dilation, groups)
    return channels_first(result if bias is None else result + bias)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    axis = (0, -1, *range(1, tensors[0].ndim - 1))[dim]
    return channels_first(torch.cat(list(map(channels_last, tensors)), axis))


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([each.unsqueeze(dim) for each in tensors], dim)


def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    """A division for each value would make the kernel wait for its instructions, not for memory."""
    wide = x.float()
    length = (wide * wide).sum(dim, keepdim=True).sqrt() if p == 2 else wide.norm(p, dim, keepdim=True)
    return (wide * length.clamp_min(eps).reciprocal()).to(x.dtype)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    return F.silu(x, inplace) if inplace else (x.float() * x.float().sigmoid()).to(x.dtype)


def _interpolate(x: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **rest: Any) -> Tensor:
    """Doubling needs no arithmetic on sizes in floating point."""
    if x.ndim != 4 or scale_factor not in (2, (2, 2)) or not mode.startswith("nearest"):
        return F.interpolate(x, size, scale_factor, mode, **rest)
    batch, channels, height, width = x.shape
    doubled = channels_last(x)[:, :, None, :, None].expand(batch, height, 2, width, 2, channels)
    return channels_first(doubled.reshape(batch, 2 * height, 2 * width, channels))


_OWN: dict[Any, Any] = {F.conv2d: _convolution, F.conv3d: _convolution, torch.cat: _cat, torch.stack: _stack}
_OWN |= {F.normalize: _normalize, F.silu: _silu, F.interpolate: _interpolate}


def _plainly(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    function = F.conv2d if x.ndim == 4 else F.conv3d
    return channels_last(function(channels_first(x), channels_first(weight), None, *settings)).contiguous()


def _compute(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    if x.ndim == 5 and (weight.shape[1], stride[0], padding[0]) == (1, 1, 0):
        frames = _compute(x.flatten(0, 1), weight[:, 0], stride[1:], padding[1:], dilation[1:], groups)
        return frames.unflatten(0, x.shape[:2])
    cudnn = torch.backends.cudnn
    if not (x.is_cuda and cudnn.enabled):
        return _plainly(x, weight, stride, padding, dilation, groups)
    # PyTorch 2.9 and 2.10 would take a kernel of their own in three dimensions, which needs many times the memory.
    settings = padding, stride, dilation, groups, cudnn.benchmark, cudnn.deterministic, x.dtype != torch.float32
    return channels_last(torch.cudnn_convolution(channels_first(x), channels_first(weight), *settings)).contiguous()


def _like(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    axes = zip(x.shape[1:-1], weight.shape[1:-1], stride, padding, dilation, strict=True)
    sizes = ((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)
    return x.new_empty(x.shape[0], *sizes, weight.shape[0])


define(
    "convolve(Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
    _compute,
    _like,
)
