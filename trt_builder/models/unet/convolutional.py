"""The residual, resampling, first and last blocks. Hosts call them alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..parts import Part, Run, Tensors, nchw, nhwc, own_forward, twice
from . import fused


def whole(block: Any, x: Tensor) -> Tensors:
    """The part of a block that takes one image and nothing else."""
    return (nhwc(own_forward(block, nchw(x))),)


DOWNSAMPLE = Part("downsample", whole, ("op", "conv"))
FIRST_LAYER = Part("first_layer", whole, ("",))
LAST_NORM = Part("last_norm", whole, ("",), fused.last_norm)


def in_one_part(part: Part, run: Run, block: Any, x: Tensor) -> Tensor:
    return nchw(part.alone(run, block, nhwc(x))[0])


def downsample(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(DOWNSAMPLE, run, block, x)


def first_layer(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(FIRST_LAYER, run, block, x)


def last_norm(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(LAST_NORM, run, block, x)


def residual(run: Run, part: Part, block: Any, time_layer: Any, x: Tensor, embedding: Tensor) -> Tensors:
    """`x` and the result have their channels last."""
    (result,) = run.part(part, block, run.distinct(x), run.distinct(run.from_time(time_layer, embedding)))
    return (twice(result) if run.halves_equal else result,)


def upsample(run: Run, part: Part, block: Any, x: Tensor, size: Sequence[int] | None) -> Tensor:
    """The target size is not always twice the input's. It reaches the plan as the shape of a tensor never read."""
    height, width = size or (2 * x.shape[2], 2 * x.shape[3])
    return nchw(part.alone(run, block, nhwc(x), x.new_empty(height, width, 1))[0])
