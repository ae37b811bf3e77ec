"""The LoRAs that ComfyUI merges into a weight as that arrives on the card. We merge the plain ones in its place."""

import functools
import sys
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....cuda.graphs import uploaded
from ....runtime.guards.patches import foreign_origin
from ....weights import merging
from ....weights.formats import is_packed, is_plain, unpacked
from ....weights.formats.int8 import group_of
from ....weights.merging import Lora
from ...lora_patches import loras_in
from ..private_api import MERGING, missing

_ROWS_COMPARED = 256
_BESIDE_THE_HOSTS = 1.1
"""Both round at random."""


def plain_loras(functions: Sequence[Any], shape: Sequence[int]) -> list[Lora] | None:
    """Return what some of the host's weight functions add, or None unless all of that is plain LoRAs."""
    if len(functions) != 1 or not are_loras(functions):
        return None
    from comfy import lora, model_patcher, weight_adapter

    (function,), adapter = functions, weight_adapter.LoRAAdapter
    code = lora.calculate_weight, adapter.calculate_weight, model_patcher.LowVramPatch.__call__
    patches = function.prepared_patches or function.patches[function.key]
    return loras_in(patches, adapter, shape) if _is_the_hosts(*code) else None


class Merger:
    """Serves one network. Each form of merge is compared with the host's own, the first time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._verdicts: dict[Hashable, bool] = {}

    def takes(self, weight: Any, functions: Sequence[Any]) -> bool:
        """Tell whether one kernel can do to a weight what some of the host's weight functions do."""
        return self._loras(unpacked("weight", weight), functions) is not None

    def on_the_card(self, weight: Any, functions: Sequence[Any]) -> list[Lora]:
        """Return the LoRAs of a weight that it `takes`. Python waits while they queue behind other transfers."""
        loras, device = self._loras(unpacked("weight", weight), functions) or [], self.device
        return [each._replace(up=uploaded(each.up, device), down=uploaded(each.down, device)) for each in loras]

    def merge(self, weight: Any, functions: Sequence[Any], loras: list[Lora] | None = None) -> None:
        """Do in place what the functions do, to a weight on the card. It keeps its format, as on a larger card."""
        own, group = unpacked("weight", weight), group_of(weight)
        if loras := loras or self.on_the_card(weight, functions):
            arguments = loras, group, self.dtype, zlib.crc32(functions[0].key.encode())
            form = own["weight"].dtype, group, len(loras) > 1, *(each.numel() > 1 for each in own.values())
            if form not in self._verdicts:
                merging.merge(ours := {name: each.clone() for name, each in own.items()}, *arguments)
                self._verdicts[form] = self._is_as_accurate(made_of(weight, ours), weight, functions)
            if self._verdicts[form]:
                return merging.merge(own, *arguments)
        weight.copy_(_rounded_like(weight, self._merged_wide(weight, functions), functions[0].key))

    def _loras(self, own: dict[str, Tensor], functions: Sequence[Any]) -> list[Lora] | None:
        return plain_loras(functions, own["weight"].shape) if merging.can_merge(own, self.device) else None

    def _is_as_accurate(self, ours: Any, before: Any, functions: Sequence[Any]) -> bool:
        def some(wide: Tensor) -> Tensor:
            return wide[:: len(wide) // _ROWS_COMPARED + 1].to(torch.float32, copy=True)

        truth = some(merged := self._merged_wide(before, functions))
        theirs = some(self._widened(_rounded_like(before, merged, functions[0].key)))
        allowed = _BESIDE_THE_HOSTS * (theirs - truth).norm() + torch.finfo(merged.dtype).eps * truth.norm()
        return bool((some(self._widened(ours)) - truth).norm() <= allowed)

    def _merged_wide(self, weight: Any, functions: Sequence[Any]) -> Tensor:
        return functools.reduce(lambda wide, function: function(wide), functions, self._widened(weight))

    def _widened(self, weight: Any) -> Tensor:
        """Return a copy that may be written into."""
        if is_packed(weight):
            return weight.to(self.dtype).dequantize()
        return weight.to(weight.dtype if is_plain(weight.dtype) else self.dtype, copy=True)


def are_loras(functions: Sequence[Any]) -> bool:
    """Tell whether some weight functions are the host's own for LoRAs, of whatever kind."""
    return not missing(MERGING) and all(type(x) is sys.modules["comfy.model_patcher"].LowVramPatch for x in functions)


@functools.lru_cache(1)
def _is_the_hosts(*functions: Any) -> bool:
    return not any(foreign_origin(each, "comfy") for each in functions)


def _rounded_like(weight: Any, wide: Tensor, key: str) -> Any:
    import comfy.float
    import comfy.utils

    seed = comfy.utils.string_to_seed(key)
    if is_packed(weight):
        return weight.requantize_from_float(wide, scale="recalculate", stochastic_rounding=seed)
    return comfy.float.stochastic_rounding(wide, weight.dtype, seed=seed)


def made_of(weight: Any, own: dict[str, Tensor]) -> Any:
    """Return a weight like the host's, made of other tensors."""
    if not is_packed(weight):
        return own["weight"]
    names, context = weight.__tensor_flatten__()
    return type(weight).__tensor_unflatten__(dict(zip(names, own.values(), strict=True)), context, None, None)
