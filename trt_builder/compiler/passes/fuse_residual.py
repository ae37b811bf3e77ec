"""A convolution takes in the residual that is added to it, so that one kernel adds that and the bias."""

from typing import Any

from torch import fx

from ...graph.convolutions import convolve
from .rewriting import aten, calls_of, rewrite

fx.wrap("convolve")


def fuse_residual(module: fx.GraphModule) -> None:
    if calls_of(module, convolve):
        rewrite(module, _pattern, _replacement, _needs_no_broadcast)


def _pattern(x: Any, weight: Any, bias: Any, residual: Any, settings: Any) -> Any:
    return aten.add.Tensor(residual, convolve(x, weight, bias, None, settings))


def _replacement(x: Any, weight: Any, bias: Any, residual: Any, settings: Any) -> Any:
    return convolve(x, weight, bias, residual, settings)


def _needs_no_broadcast(given: dict[str, Any]) -> bool:
    residual = getattr(given["residual"], "meta", {})
    return all(residual.get(key) == given["convolve"].meta[key] for key in ("shape", "dtype"))
