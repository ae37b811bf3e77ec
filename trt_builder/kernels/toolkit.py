"""The operations that `models.fused` builds parts from, in the model's own precision or with products in 8 bits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cuda.torch_api import scaled_mm
from . import int8, norms, pointwise, products, upsampling
from .int8_operators import group_for
from .int8_products import product

# FP8 is floating point, so a scale need only bring values into its range. This one keeps three bits of every weight
# from 0.0002 to 7. Activations come out of a norm or a gate, and are left as they are.
_WEIGHT_SCALE = 64.0
_FP8 = torch.float8_e4m3fn

Keep = Callable[[Any, Callable[[], Tensor]], Tensor]
"""(key, compute): the result of `compute`, which need not run again until the weights change."""


class Toolkit:
    add_into = staticmethod(pointwise.add_into)
    upsample = staticmethod(upsampling.upsample)
    _scale = 1.0

    def group_norm(self, norm: Any, x: Tensor, silu: bool, bias: Tensor | None = None, time: Any = None) -> Tensor:
        return norms.group_norm(x, norm.weight, norm.bias, norm.num_groups, norm.eps, silu, bias, time)

    def layer_norm(self, norm: Any, x: Tensor, add: Tensor | None = None, bias: Tensor | None = None) -> Any:
        """Return `x + add + bias`, and the norm of `x + add` in the form that the products below take."""
        return norms.layer_norm(norm, x, x.dtype, add, bias)

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def after_attention(self, layer: Any, x: Tensor) -> Tensor:
        return layer(x)

    def three(self, layers: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
        if not products.suit(x.device):
            return tuple(self.linear(layer, x) for layer in layers)
        return products.three(x, [self._weight(layer) for layer in layers], self._scale, layers[0].weight.dtype)

    def gated(self, layer: Any, x: Tensor) -> Tensor:
        if not products.suit(x.device):
            return pointwise.gate(self.linear(layer, x), x.dtype)
        return products.gated(x, self._weight(layer), layer.bias, self._scale)

    def add_product(self, out: Tensor, layer: Any, x: Tensor) -> Tensor:
        """Add `layer(x)` to `out`, without the layer's bias."""
        out.flatten(0, -2).addmm_(x.flatten(0, -2), layer.weight.T)
        return out

    def _weight(self, layer: Any) -> Tensor:
        return layer.weight


class Fp8Toolkit(Toolkit):
    _scale = 1 / _WEIGHT_SCALE

    def __init__(self, copies: dict[Any, Tensor], keep: Keep) -> None:
        """`copies` holds each layer's weight in FP8, at a fixed address."""
        self._copies, self._keep = copies, keep

    def layer_norm(self, norm: Any, x: Tensor, add: Tensor | None = None, bias: Tensor | None = None) -> Any:
        return norms.layer_norm(norm, x, _FP8, add, bias)

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        return self._product(layer, x, layer.bias)

    def add_product(self, out: Tensor, layer: Any, x: Tensor) -> Tensor:
        return self.add_into(out, self._product(layer, x, None))

    def _product(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        weight, scales = self._weight(layer).T, _scales(x.device)
        product = scaled_mm(x.flatten(0, -2), weight, *scales, bias=bias, out_dtype=layer.weight.dtype)
        return product.unflatten(0, x.shape[:-1])

    def _weight(self, layer: Any) -> Tensor:
        if layer not in self._copies:
            self._copies[layer] = torch.empty_like(layer.weight, dtype=_FP8)
        copy = self._copies[layer]
        return self._keep(layer, lambda: pointwise.convert_into(copy, layer.weight, _WEIGHT_SCALE))


class Int8Toolkit(Toolkit):
    """The toolkit for layers whose weights are stored in INT8."""

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        return self.three([layer], x)[0]

    after_attention = linear

    def three(self, layers: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
        rounded = _rounded(x)
        return tuple(product(*rounded, each.weight, each.weight_scale, each.bias, x.dtype) for each in layers)

    def gated(self, layer: Any, x: Tensor) -> Tensor:
        return pointwise.gate(self.linear(layer, x), x.dtype)

    def add_product(self, out: Tensor, layer: Any, x: Tensor) -> Tensor:
        return product(*_rounded(x), layer.weight, layer.weight_scale, None, x.dtype, None, out)


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    return int8.quantize(x, group_for(x.shape[-1]))


@functools.cache
def _scales(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.ones((), device=device), torch.full((), 1 / _WEIGHT_SCALE, device=device)
