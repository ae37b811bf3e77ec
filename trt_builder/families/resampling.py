"""The down- and upsampling blocks of UNets. Hosts call them alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .parts import Part, Run, Tensors, nchw, nhwc, own_forward


def _downsample(block: Any, x: Tensor) -> Tensors:
    return (nhwc(own_forward(block, nchw(x))),)


DOWNSAMPLE = Part("downsample", _downsample, ("op", "conv"))


def downsample(run: Run, block: Any, x: Tensor) -> Tensor:
    return nchw(run.part(DOWNSAMPLE, block, nhwc(x))[0])


def upsample(run: Run, part: Part, block: Any, x: Tensor, size: Sequence[int] | None) -> Tensor:
    """The target size is not always twice the input's. It reaches the plan as the shape of a tensor never read."""
    height, width = size or (2 * x.shape[2], 2 * x.shape[3])
    return nchw(run.part(part, block, nhwc(x), x.new_empty(height, width, 1))[0])
