"""Doubling an image and convolving it become one operator, which our kernel computes in 4/9 of the arithmetic."""

from typing import Any

from torch import fx

from ...graph.convolutions import SAME_3X3, convolve, double, upsample
from .rewriting import calls_of, rewrite, shape_of

fx.wrap("convolve")
fx.wrap("double")
fx.wrap("upsample")


def fuse_upsample(module: fx.GraphModule) -> None:
    if calls_of(module, double):
        rewrite(module, _pattern, _replacement, lambda given: shape_of(given["weight"])[1:3] == [3, 3])


def _pattern(x: Any, weight: Any, bias: Any) -> Any:
    return convolve(double(x), weight, bias, None, SAME_3X3)


def _replacement(x: Any, weight: Any, bias: Any) -> Any:
    return upsample(x, weight, bias)
