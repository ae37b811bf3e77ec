"""Merging plain LoRAs into a linear layer's weight as it is stored."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.host import Architecture
from ..kernels.int8_operators import triton_multiplies_int8
from .formats import is_plain
from .formats.int8 import rotated

_MAX_ELEMENTS = 2**31 - 2**20


class Lora(NamedTuple):
    """Adds `factor * up @ down` to a weight, from one of its rows on."""

    up: Tensor
    down: Tensor
    factor: float
    first_row: int = 0


def can_merge(own: Mapping[str, Tensor], device: torch.device) -> bool:
    """`own` has a weight's plain tensors, wherever they lie."""
    weight, scale = own["weight"], own.get("weight_scale")
    if weight.ndim != 2 or own.keys() - {"weight", "weight_scale"}:
        return False
    if is_plain(weight.dtype) or not triton_multiplies_int8(device):
        return is_plain(weight.dtype) and scale is None
    from ..kernels.lora import DTYPES

    is_scaled = weight.is_floating_point() if scale is None else scale.dtype == torch.float32 and scale.is_contiguous()
    return is_scaled and weight.dtype in DTYPES and weight.is_contiguous() and weight.numel() < _MAX_ELEMENTS


def merge(own: Mapping[str, Tensor], loras: Sequence[Lora], group: int, dtype: torch.dtype, seed: int) -> None:
    """Change `own` in place. `group` is that of its rotation, and `dtype` what the model computes in."""
    weight = own["weight"]
    up, down, factor, _ = _as_one(loras, weight, weight.dtype if is_plain(weight.dtype) else dtype)
    if is_plain(weight.dtype):
        weight.addmm_(up, down, alpha=factor)
        return
    from ..kernels import lora

    if group > 1:  # The rotation is linear, so only the narrow factor needs it.
        down = (down.reshape(-1, group) @ _rotation(group, dtype, down.device)).view(down.shape)
    lora.merge(weight, own.get("weight_scale"), up.contiguous(), down.contiguous(), factor, seed)


def compile_for(architecture: Architecture) -> None:
    """Compile the kernels that merge LoRAs into a model's weights, or load them from Triton's cache."""
    from ..kernels import lora

    stored = {dtype for each in architecture.config.get("storage", ()) for dtype in each["dtypes"].values()}
    for dtype in {getattr(torch, name) for name in stored} & set(lora.DTYPES):
        lora.compile_for(dtype, getattr(torch, architecture.dtype))


def _as_one(loras: Sequence[Lora], weight: Tensor, dtype: torch.dtype) -> Lora:
    """Put LoRAs side by side, so that the weight is rounded once."""
    if len(loras) == 1 and len((only := loras[0]).up) == len(weight):
        return Lora(only.up.to(dtype), only.down.to(dtype), only.factor)
    down = torch.cat([each.down.to(dtype) for each in loras])
    up = down.new_zeros(len(weight), len(down))
    for each, own in zip(loras, up.split([len(each.down) for each in loras], 1), strict=True):
        own[each.first_row : each.first_row + len(each.up)].add_(each.up, alpha=each.factor)
    return Lora(up, down, 1.0)


@functools.cache
def _rotation(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return rotated(torch.eye(group), group).to(device, dtype)
