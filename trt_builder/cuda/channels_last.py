"""Convolutions whose operands have their channels last in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .operators import define


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.ndim), 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def dense(x: Tensor) -> Tensor:
    """Copy a tensor into contiguous memory. In a trace this fixes the layout, and Inductor drops a needless copy."""
    return x.clone(memory_format=torch.contiguous_format)


def convolution(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    """Convolve with the channels last. An export, which is on the meta device, gets PyTorch's own operator."""
    return (_plainly if x.device.type == "meta" else torch.ops.trt_builder.convolve)(x, weight, *settings)


def convolved_shape(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> list[Any]:
    axes = zip(x.shape[1:-1], weight.shape[1:-1], stride, padding, dilation, strict=True)
    sizes = ((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)
    return [x.shape[0], *sizes, weight.shape[0]]


def _plainly(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    function = F.conv2d if x.ndim == 4 else F.conv3d
    return channels_last(function(channels_first(x), channels_first(weight), None, *settings)).contiguous()


def _compute(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    if x.ndim == 5 and (weight.shape[1], stride[0], padding[0]) == (1, 1, 0):
        frames = _compute(x.flatten(0, 1), weight[:, 0], stride[1:], padding[1:], dilation[1:], groups)
        return frames.unflatten(0, x.shape[:2])
    cudnn = torch.backends.cudnn
    if not (x.is_cuda and cudnn.enabled) or x.dtype == torch.float32:  # The host's setting then decides on TF32.
        return _plainly(x, weight, stride, padding, dilation, groups)
    # PyTorch 2.9 and 2.10 would take a kernel of their own for 16 bits in 3D, which needs many times the memory.
    settings = padding, stride, dilation, groups, cudnn.benchmark, cudnn.deterministic, True
    return channels_last(torch.cudnn_convolution(channels_first(x), channels_first(weight), *settings)).contiguous()


define(
    "convolve(Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
    _compute,
    lambda x, *rest: x.new_empty(convolved_shape(x, *rest)),
)
