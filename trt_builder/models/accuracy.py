"""The accuracy limit, and the float32 truth that it is measured against."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.errors import Inaccurate
from ..core.precisions import DEFAULT_PRECISION, PRECISIONS
from ..core.reasons import Code, Reason
from ..cuda.torch_api import tree_leaves, tree_map, tree_map_only, without_autocast

LIMIT = PRECISIONS[DEFAULT_PRECISION].call_limit
LATENT_LIMIT = 0.03
TIMES_PYTORCH = 4
# The relative error of one rounding, in steps of the dtype; and that of float32's sums in another order.
_ROUNDING, _SUMMING = 0.2, 1e-5


@dataclass(frozen=True)
class Verdict:
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    @property
    def reason(self) -> Reason:
        """Why it has not passed."""
        is_finite = math.isfinite(self.error)
        return Code.INACCURATE(f"{self.error:.3g}", f"{self.limit:.3g}") if is_finite else Code.NOT_FINITE()

    def __str__(self) -> str:
        if not math.isfinite(self.error):
            return "values that are not finite"
        return f"a relative error of {self.error:.3g}, where the limit is {self.limit:.3g}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error, or infinity if either side is not finite, so that it passes no limit."""
    if actual.shape != expected.shape:
        return math.inf
    expected = expected.float()
    error = (actual.to(torch.float32, copy=True).sub_(expected).norm() / expected.norm().clamp_min(1e-20)).item()
    return error if math.isfinite(error) else math.inf


def judge(
    actual: Sequence[Tensor], pytorch: Callable[[], Sequence[Tensor]], truth: Sequence[Tensor], limit: float
) -> Verdict:
    """Hold `actual` to `limit`, or to a multiple of PyTorch's own error if that is more."""
    error = max(map(relative_error, actual, truth))
    if error > limit and math.isfinite(own := max(map(relative_error, pytorch(), truth))):
        limit = max(limit, TIMES_PYTORCH * own)
    return Verdict(error, limit)


def check_call(actual: Tensor, pytorch: Tensor, truth: Callable[[], Tensor], limit: float) -> Verdict:
    """Compare the output of one network call with the host's own, and with float32 only if they are far apart."""
    difference = relative_error(actual, pytorch)
    # By the triangle inequality this much agreement meets the limit, whatever PyTorch's own error is.
    if difference <= limit * (1 - 1 / TIMES_PYTORCH):
        return Verdict(difference, limit)
    return judge([actual], lambda: [pytorch], [truth()], limit)


def require(verdict: Verdict) -> None:
    if not verdict.passed:
        raise Inaccurate(verdict.reason)


def require_of_each(
    actual: Sequence[Tensor],
    pytorch: Sequence[Tensor],
    truth: Callable[[], Sequence[Tensor]],
    limit: float | Sequence[float],
) -> None:
    """Hold each output to `check_call`, with one limit for all or one each. `truth` is called at most once."""
    once, limits = functools.cache(truth), limit if isinstance(limit, Sequence) else [limit] * len(actual)
    for index, (ours, theirs, own) in enumerate(zip(actual, pytorch, limits, strict=True)):
        require(check_call(ours, theirs, functools.partial(lambda at: once()[at], index), own))


def limit_for_added(result: Tensor, inputs: Sequence[Tensor], limit: float) -> float:
    """Return the limit for a block's whole result that holds what it has added to one of its inputs to `limit`.

    No limit is tighter than what PyTorch's own rounding of the result would allow.
    """
    if not result.is_floating_point():
        return limit
    added = min([1.0, *(relative_error(each, result) for each in inputs if each.is_floating_point())])
    rounding = max(_ROUNDING * torch.finfo(result.dtype).eps, _SUMMING)
    return max(limit * added, min(limit, TIMES_PYTORCH * rounding))


def in_float32(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` in float32. Weights are widened one layer at a time, so no second model is needed."""
    with _WidenWeights(), without_autocast("cuda"), without_autocast("cpu"):
        return function(*tree_map(_widen, inputs))


def in_float32_by_image(function: Callable[..., Sequence[Tensor]], *inputs: Any) -> list[Tensor]:
    """Do as `in_float32` in less memory, where each tensor of `inputs` has the batch as its first axis."""
    batch = len(next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)))
    images = [tree_map_only(Tensor, itemgetter(slice(at, at + 1)), inputs) for at in range(batch)]
    return [torch.cat(outputs) for outputs in zip(*(in_float32(function, *image) for image in images), strict=True)]


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class _WidenWeights(TorchFunctionMode):
    LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d, F.group_norm, F.layer_norm, getattr(F, "rms_norm", None))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.LAYERS:
            args, kwargs = tree_map(_widen, (args, kwargs))
        return func(*args, **(kwargs or {}))
