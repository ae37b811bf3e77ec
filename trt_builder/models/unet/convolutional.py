"""The residual, resampling, first and last blocks. Hosts call them alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Part, Tensors
from ..layers import own_forward
from . import fused
from .run import Run, twice


def whole(block: Any, x: Tensor) -> Tensors:
    """Compute a block that takes one image and nothing else."""
    return (channels_last(own_forward(block, channels_first(x))),)


DOWNSAMPLE = Part("downsample", whole, ("op", "conv"))
FIRST_LAYER = Part("first_layer", whole, ("",))
LAST_NORM = Part("last_norm", whole, ("",), fused.last_norm)


def in_one_part(part: Part, run: Run, block: Any, x: Tensor) -> Tensor:
    return channels_first(run.piece_of(part, block, channels_last(x))[0])


def downsample(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(DOWNSAMPLE, run, block, x)


def first_layer(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(FIRST_LAYER, run, block, x)


def last_norm(run: Run, block: Any, x: Tensor) -> Tensor:
    return in_one_part(LAST_NORM, run, block, x)


def residual(run: Run, part: Part, block: Any, time_layer: Any, x: Tensor, embedding: Tensor) -> Tensors:
    """Run a residual block. `x` and the result have their channels last."""
    (result,) = run.part(part, block, run.distinct(x), run.distinct(run.from_time(time_layer, embedding)))
    return (twice(result) if run.halves_equal else result,)


def upsample(run: Run, part: Part, block: Any, x: Tensor, size: Sequence[int] | None) -> Tensor:
    """Run an upsampling block. Its target size reaches the plan as the shape of a tensor that is never read."""
    height, width = size or (2 * x.shape[2], 2 * x.shape[3])
    return channels_first(run.piece_of(part, block, channels_last(x), x.new_empty(height, width, 1))[0])
