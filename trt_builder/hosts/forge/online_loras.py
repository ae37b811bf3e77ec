"""The LoRAs that Forge Neo merges into a copy of a weight at each use: online ones, and those of offloaded layers.

For the length of a call, a plain one is a hook that adds its two narrow products to its layer's. So plans read the
weight as it is stored, in any format.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.overrides import with_entries
from ...cuda.graphs import uploaded
from ...runtime.guards.fingerprint import layers_of
from ...runtime.guards.patches import foreign_origin
from ...weights.formats import is_linear
from ...weights.merging import Lora
from ..lora_patches import loras_in
from .neo import PACKAGES


class OnlineLoras:
    """Serves one pass of a sampler."""

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._layers, self._device, self._dtype = list(filter(is_linear, layers_of(network))), device, dtype
        self._changes: dict[Any, dict[str, Any]] = {}
        """By Neo's function. Guards look for the same hook at each call."""

    @contextmanager
    def as_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                functions = vars(layer).get("weight_function", ())
                if len(functions) == 1 and not (layer._forward_hooks or layer._forward_pre_hooks):
                    if functions[0] not in self._changes:
                        self._changes[functions[0]] = self._changes_for(layer, functions[0])
                    stack.enter_context(with_entries(vars(layer), self._changes[functions[0]]))
            yield

    def _changes_for(self, layer: Any, function: Any) -> dict[str, Any]:
        base, adapter = sys.modules["backend.patcher.base"], sys.modules["backend.patcher.lora"].weight_adapter
        code = base.merge_lora_to_weight, base.LowVramPatch.__call__, adapter.LoRAAdapter.calculate_weight
        if type(function) is not base.LowVramPatch or any(foreign_origin(each, PACKAGES) for each in code):
            return {}
        patches = function.patches[function.key]
        if not (loras := loras_in(patches, adapter.LoRAAdapter, layer.weight.shape)):
            return {}
        # Neo leaves room on the card for online LoRAs alone, whose patches end in True.
        place = self._device if any(patch[-1] is True for patch in patches) else None
        loras = [x._replace(up=x.up.to(place, self._dtype), down=x.down.to(place, self._dtype)) for x in loras]
        return {"weight_function": [], "_forward_hooks": OrderedDict({-1: functools.partial(_add, loras)})}


def _add(loras: list[Lora], layer: Any, given: tuple[Tensor], product: Tensor) -> Tensor:
    (x,), total = given, product.clone(memory_format=torch.contiguous_format)
    for lora in loras:
        up, down = (uploaded(each, x.device).to(x.dtype) for each in (lora.up, lora.down))
        rows = total.view(-1, total.shape[-1])[:, lora.first_row : lora.first_row + len(up)]
        rows.addmm_(F.linear(x, down).reshape(-1, len(down)), up.T, alpha=lora.factor)
    return total
