"""FP8, plain or with a scale for each layer or row. No wider copy of a weight outlives its product."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...cuda.torch_api import scaled_mm
from .plain import Format, Settings, Shape
from .torchao import is_torchaos

_MAX = 448.0
# cuBLAS multiplies in FP8 only matrices whose sides are multiples of this.
_SIDE = 16


class Fp8(Format):
    dtypes = names = ("float8_e4m3fn", "float8_e5m2")
    scales = ("weight_scale", "input_scale")
    precision = "fp8"

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if len(inner) != 2:
            return None
        data, scale = inner.values()
        is_known = (scale.numel() == 1 or is_torchaos(weight)) and _is_fp8(data) and data.shape == weight.shape
        return {"": data, "_scale": scale} if is_known else None

    def settings_of(self, layer: Any, own: dict[str, Tensor]) -> Settings:
        """Return the number of scales for a layer of torchao's, which finds those of its inputs at each call."""
        return {"scales": own["weight_scale"].numel()} if is_torchaos(layer.weight) else {}

    def shapes(self, settings: Settings) -> dict[str, Shape]:
        return {"weight_scale": (settings["scales"], 1)} if settings else {}

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        sizes = self.shapes(settings).items()
        return {name: 0.5 + torch.rand(size, generator=generator, device=generator.device) for name, size in sizes}

    def can_round_inputs(self, in_features: int, out_features: int) -> bool:
        return not (in_features % _SIDE or out_features % _SIDE)

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        weight, scale = own["weight"], own.get("weight_scale")
        # Only products over many tokens gain. Inputs in float32 ask for the truth, and an export has decoded weights.
        if not (round_inputs and _is_fp8(weight) and x.ndim > 2 and x.dtype.itemsize == 2):
            return F.linear(x, weight.to(x.dtype) if scale is None else weight.to(x.dtype) * scale.to(x.dtype), bias)
        if settings:
            largest = x.flatten(0, -2).float().abs().amax(1 if settings["scales"] > 1 else (0, 1), keepdim=True)
            x_scale, scale = largest.clamp_min(1e-12) / _MAX, own["weight_scale"].float().view(1, -1)
        else:
            one, given = weight.new_ones((), dtype=torch.float32), (own.get("input_scale"), scale)
            x_scale, scale = (one if each is None else each.float().reshape(()) for each in given)
        narrow = (x.flatten(0, -2).float() / x_scale).clamp(-_MAX, _MAX).to(torch.float8_e4m3fn)
        return scaled_mm(narrow, weight.T, x_scale, scale, bias=bias, out_dtype=x.dtype).unflatten(0, x.shape[:-1])

    def as_operand(self, weight: Tensor) -> Tensor:
        """Return the weight as bytes. TensorRT has FP8 only from the RTX 40 series on, and only one of its forms."""
        return weight.view(torch.uint8)

    def decode(self, operand: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
        """Decode bytes in arithmetic that a backend fuses into one pass."""
        form, byte = torch.finfo(stored), operand.float()
        steps, least = 1 / form.eps, math.log2(form.smallest_normal * form.eps)
        sign = torch.floor(byte / 128)
        exponent = (torch.floor((byte - 128 * sign) / steps) - 1).clamp(min=0)
        return ((1 - 2 * sign) * (byte - 128 * sign - steps * exponent) * torch.pow(2.0, exponent + least)).to(dtype)


def _is_fp8(weight: Tensor) -> bool:
    return weight.dtype.itemsize == 1 and weight.dtype.is_floating_point
