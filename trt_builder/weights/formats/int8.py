"""INT8 with a scale for the layer or for each of its rows, plain or rotated as in ConvRot.

A rotation is a Hadamard matrix on each group of channels. It spreads outliers over the group, and is its own inverse.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.errors import NotCovered
from ...core.reasons import Code
from ...cuda.operators import define
from ...cuda.torch_api import int8_mm
from ...kernels.int8_operators import DTYPES, GROUPS, int8_linear, triton_multiplies_int8
from .plain import Format, Settings, Shape
from .torchao import is_torchaos

WIDE_INPUTS = "wide_inputs"
"""Among a layer's settings if its file forbids the rounding of inputs."""
_MAX = 127
# Cards multiply INT8 only in matrices whose sides are multiples of this.
_SIDE = 16
_SEEDED_STEPS = 32
"""To a standard deviation."""


class Int8(Format):
    dtypes = ("int8",)
    names = ("int8_tensorwise",)
    scales = ("weight_scale",)
    precision = "int8"
    gains_when_widened = False

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if len(inner) != 2:
            return None
        data, scale = inner.values()
        if data.dtype != torch.int8 or data.shape != weight.shape:
            return None
        if scale.numel() not in (1, len(data)):
            raise NotCovered(Code.DAMAGED_WEIGHT(f"a layer of {len(data)} rows has {scale.numel()} scales"))
        return {"": data, "_scale": scale}

    def settings_of(self, layer: Any, own: dict[str, Tensor]) -> Settings:
        if type(layer).__name__ == "StoredLinear":
            return dict(layer.settings)
        if not (hasattr(weight := layer.weight, "params") or is_torchaos(weight)):
            raise NotCovered(Code.UNKNOWN_FORMAT("a weight", "int8 without a scale"))
        if (group := group_of(weight)) not in (1, *GROUPS) or weight.shape[-1] % group:
            raise NotCovered(
                Code.DAMAGED_WEIGHT(f"a layer of width {weight.shape[-1]} is rotated in groups of {group}")
            )
        return {"group": group, "scales": own["weight_scale"].numel()}

    def shapes(self, settings: Settings) -> dict[str, Shape]:
        return {"weight_scale": (settings["scales"],)}

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        sizes = shape, own["weight_scale"].shape
        weight, scale = (torch.randn(size, generator=generator, device=generator.device) for size in sizes)
        scale = (1 + 0.1 * scale) * shape[1] ** -0.5 / _SEEDED_STEPS
        return {"weight": weight.mul_(_SEEDED_STEPS).clamp_(-_MAX, _MAX), "weight_scale": scale}

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        weight, scale, group = own["weight"], own["weight_scale"], settings["group"]
        # Inputs in float32 ask for the truth, and exports decode weights.
        if weight.dtype == torch.int8 and x.dtype.itemsize == 2 and WIDE_INPUTS not in settings:
            return int8_linear(x, weight, scale, bias, group)
        return F.linear(rotated(x, group), (weight.float() * scale.float().view(-1, 1)).to(x.dtype), bias)

    def as_operand(self, weight: Tensor) -> Tensor:
        """Return the weight as bytes. TensorRT takes INT8 only into layers that dequantise with constant scales."""
        return weight.view(torch.uint8)

    def decode(self, operand: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
        byte = operand.float()
        return byte - 256 * torch.floor(byte / 128)


def group_of(weight: Any) -> int:
    """Return how many channels are rotated together in one of the host's weights, which is 1 without a rotation."""
    stated: Any = getattr(weight, "params", None)
    return stated.convrot_groupsize if getattr(stated, "convrot", False) else 1


def suits(layer: Any) -> bool:
    return type(layer).__name__ == "Linear" and not (layer.in_features % _SIDE or layer.out_features % _SIDE)


def rotated(x: Tensor, group: int) -> Tensor:
    if group == 1:
        return x
    place = torch.arange(4, device=x.device)
    matrix = four = 0.5 - (place[:, None] + place == 3).to(x.dtype)
    while len(matrix) < group:
        matrix = (matrix[:, None, :, None] * four[:, None]).reshape(4 * len(matrix), -1)
    return (x.unflatten(-1, (x.shape[-1] // group, group)) @ matrix).flatten(-2)


def quantized(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the rows, rotated and rounded, and a column of their scales."""
    turned = rotated(rows.float(), group)
    scales = turned.abs().amax(-1, keepdim=True).clamp_min(1e-30) / _MAX
    return (turned / scales).round().to(torch.int8), scales


def _linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: int, rotates: bool = False, group: int = 256
) -> Tensor:
    """Multiply as comfy-kitchen's operator does, for hosts that lack it."""
    group = group if rotates else 1
    if triton_multiplies_int8(x.device):
        from ...kernels import int8, int8_products

        return int8_products.product(*int8.quantize(x, group), weight, scale, bias, DTYPES[dtype])
    rounded, rows = quantized(x.flatten(0, -2), group)
    result = int8_mm(rounded, weight.T) * rows * scale.flatten() + (0 if bias is None else bias)
    return result.to(DTYPES[dtype]).unflatten(0, x.shape[:-1])


define(
    "int8_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, int dtype, bool rotates=False, int group=256)"
    " -> Tensor",
    _linear,
    lambda x, weight, *rest: x.new_empty(*x.shape[:-1], len(weight)),
)
