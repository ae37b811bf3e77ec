"""Tracing code that has its channels first, so that its tensors become views of others that have them last."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...cuda.channels_last import channels_first, channels_last, convolved_shape
from ...graph.convolutions import convolve, double, group_norm


class ChannelsLast(TorchFunctionMode):
    def __init__(self, record: Callable[..., Tensor]) -> None:
        """`record(operator, its result's shape, *its arguments)` adds one of our operators to the graph."""
        super().__init__()
        self._record = record
        self._own: dict[Any, Any] = dict.fromkeys((F.conv2d, F.conv3d), self._convolution)
        self._own |= {F.group_norm: self._group_norm, F.interpolate: self._interpolate}
        self._own |= {torch.cat: _cat, torch.stack: _stack, F.normalize: _normalize}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._own.get(func, func)(*args, **(kwargs or {}))

    def _convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        x, weight = channels_last(x), channels_last(weight)
        shape = convolved_shape(x, weight, *settings)
        return channels_first(self._record(convolve, shape, x, weight, bias, None, settings))

    def _group_norm(
        self, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        if weight is None or bias is None:
            return F.group_norm(x, num_groups, weight, bias, eps)
        x = channels_last(x)
        return channels_first(self._record(group_norm, x.shape, x, None, weight, bias, num_groups, eps, False))

    def _interpolate(
        self, x: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **rest: Any
    ) -> Any:
        if x.ndim != 4 or scale_factor not in (2, (2, 2), [2, 2]) or not mode.startswith("nearest"):
            return F.interpolate(x, size, scale_factor, mode, **rest)
        batch, channels, height, width = x.shape
        return channels_first(self._record(double, (batch, 2 * height, 2 * width, channels), channels_last(x)))


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    axis = (0, -1, *range(1, tensors[0].ndim - 1))[dim]
    return channels_first(torch.cat(list(map(channels_last, tensors)), axis))


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([each.unsqueeze(dim) for each in tensors], dim)


def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    """Normalise by a reciprocal. A division for each value would bind the kernel by its instructions."""
    wide = x.float()
    length = (wide * wide).sum(dim, keepdim=True).sqrt() if p == 2 else wide.norm(p, dim, keepdim=True)
    return (wide * length.clamp_min(eps).reciprocal()).to(x.dtype)
