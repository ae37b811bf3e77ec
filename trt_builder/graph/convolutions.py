"""Our operators on images and videos whose channels come last. Each is written here in plain PyTorch.

The CPU, Inductor and the export to ONNX take these forms. The `triton` tactic takes those in `KERNELS`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cuda.channels_last import channels_first, channels_last, convolution, dense
from .operators import neighbourhood, operator

Settings = tuple[list[int], list[int], list[int], int]
"""A convolution's stride, padding, dilation and groups."""
SAME_3X3 = [1, 1], [1, 1], [1, 1], 1


@operator
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: Settings) -> Tensor:
    """Convolve, and add the bias and the residual apart, where they fuse with what follows."""
    result = convolution(dense(x), dense(weight), *settings)
    result = result if bias is None else result + bias
    return result if residual is None else residual + result


@operator
def double(x: Tensor) -> Tensor:
    """Repeat each pixel twice along both sides, without the arithmetic on sizes in floating point that ATen does."""
    batch, height, width, channels = x.shape
    doubled = x[:, :, None, :, None].expand(batch, height, 2, width, 2, channels)
    return doubled.reshape(batch, 2 * height, 2 * width, channels)


@operator
def upsample(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Double an image, and convolve it with a 3x3 kernel."""
    return convolve(double(x), weight, bias, None, SAME_3X3)


@operator
def group_norm(
    x: Tensor, shift: Tensor | None, gain: Tensor, bias: Tensor, groups: int, eps: float, silu: bool
) -> Tensor:
    """Return the group norm of `x + shift`, and perhaps its SiLU."""
    normed = channels_last(F.group_norm(channels_first(x if shift is None else x + shift), groups, gain, bias, eps))
    return F.silu(normed) if silu else normed


def _neighbourhood(q: Tensor, k: Tensor, v: Tensor, window: list[int], scale: float) -> Tensor:
    from ..kernels.attention.neighbourhood import attend

    return attend(q, k, v, window, scale)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: Settings) -> Tensor:
    from ..kernels.pointwise import add_into

    stride, padding, _, groups = settings
    if weight[0].numel() == weight.shape[-1] and max(stride) == groups == 1 and not any(padding):
        result, bias = F.linear(x, weight.flatten(1), bias).contiguous(), None
    else:
        result = convolution(x.contiguous(), weight.contiguous(), *settings)
    if bias is None and residual is None:
        return result
    return add_into(result, None if residual is None else residual.contiguous(), bias)


def _upsample(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from ..kernels import pointwise, upsampling

    result = upsampling.upsample(x, weight.contiguous())
    return result if bias is None else pointwise.add_into(result, None, bias)


def _group_norm(x: Tensor, shift: Any, gain: Tensor, bias: Tensor, groups: int, eps: float, silu: bool) -> Tensor:
    from ..kernels import norms

    return norms.group_norm(x.contiguous(), gain, bias, groups, eps, silu, shift)


KERNELS: dict[Any, Callable[..., Tensor]] = {convolve: _convolve, upsample: _upsample, group_norm: _group_norm}
KERNELS[neighbourhood] = _neighbourhood
# No kernel writes into its inputs, so a copy is needed only where the order in memory changes.
KERNELS[torch.ops.aten.clone.default] = lambda x, memory_format=None: x.contiguous()
