"""A group norm takes in the bias of the convolution before it, and the SiLU after it."""

from typing import Any

from torch import fx

from ...graph.convolutions import convolve, group_norm
from .rewriting import aten, calls_of, rewrite

fx.wrap("convolve")
fx.wrap("group_norm")


def fuse_group_norm(module: fx.GraphModule) -> None:
    if calls_of(module, group_norm):
        rewrite(module, _then_silu, _with_silu)
        rewrite(module, _after_a_bias, _with_the_bias)


def _then_silu(x: Any, gain: Any, bias: Any, groups: Any, eps: Any) -> Any:
    return aten.silu.default(group_norm(x, None, gain, bias, groups, eps, False))


def _with_silu(x: Any, gain: Any, bias: Any, groups: Any, eps: Any) -> Any:
    return group_norm(x, None, gain, bias, groups, eps, True)


def _after_a_bias(x: Any, weight: Any, shift: Any, how: Any, gain: Any, bias: Any, groups: Any, eps: Any) -> Any:
    return group_norm(convolve(x, weight, shift, None, how), None, gain, bias, groups, eps, True)


def _with_the_bias(x: Any, weight: Any, shift: Any, how: Any, gain: Any, bias: Any, groups: Any, eps: Any) -> Any:
    return group_norm(convolve(x, weight, None, None, how), shift, gain, bias, groups, eps, True)
