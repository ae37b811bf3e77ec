"""Weights under ComfyUI's classic memory management: on the card or, under partial loading, in RAM."""

import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ....core.host import Host
from ....weights.formats import format_of, is_plain, unpacked
from ....weights.formats.kitchen import rounds_inputs
from ....weights.kept import Keeper
from ....weights.lease import stored
from ....weights.streaming import StreamedWeights
from .loras import Merger, are_loras, made_of
from .pinned import ClassicCopy

PATCH_LISTS = frozenset(("weight_function", "bias_function"))
PLAIN_SETTINGS = {"comfy_cast_weights": False, **dict.fromkeys(PATCH_LISTS, ())}


class ClassicWeights(StreamedWeights):
    patch_lists, plain_settings = PATCH_LISTS, PLAIN_SETTINGS

    def __init__(self, host: Host, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(host, device)
        self._merger, self._keeper = Merger(device, dtype), Keeper(self.prefetcher)
        self._copies: defaultdict[Any, ClassicCopy] = defaultdict(ClassicCopy)
        self.frozen: Hashable = None
        """Stands for the present image, if nothing can rewrite its weights. Only then are merged ones kept."""

    def merges(self, layer: Any) -> bool:
        if not are_loras([*layer.weight_function, *layer.bias_function]):
            return False
        if is_plain(dtype := stored(layer)["weight"].dtype):
            return not layer.bias_function and self._merger.takes(layer.weight, layer.weight_function)
        return format_of(dtype).exports and bool(rounds_inputs(layer))

    def merged(self, layer: Any, own: dict[str, Tensor]) -> dict[str, Tensor]:
        started = time.perf_counter()
        weight = {name: own[name].clone() for name in unpacked("weight", layer.weight) if layer.weight_function}
        if weight:
            self._merger.merge(made_of(layer.weight, weight), layer.weight_function)
        for function in layer.bias_function:
            own = own | {"bias": function(own["bias"].clone())}
        if self.frozen and layer.weight.is_cpu:
            self._keeper.offer(self._copies[layer], self.frozen, own | weight, time.perf_counter() - started)
        return own | weight

    def kept(self, layer: Any) -> dict[str, Tensor]:
        return self._copies[layer].weights(self.frozen) if layer in self._copies else {}

    def end_image(self, network: Any) -> None:
        super().end_image(network)
        self.frozen = None

    def restore(self) -> None:
        super().restore()
        self._copies.clear()

    @property
    def is_restored(self) -> bool:
        return super().is_restored and not self._copies

    def patched(self, layer: Any) -> dict[str, Tensor]:
        from comfy.ops import cast_bias_weight

        dtypes = {"dtype": layer.weight.dtype, "bias_dtype": getattr(layer.bias, "dtype", None)}
        pair = zip(("weight", "bias"), cast_bias_weight(layer, device=self.device, **dtypes), strict=True)
        return {name: weight for name, weight in pair if weight is not None}


def patches_at_use(layer: Any) -> bool:
    return any(getattr(layer, name, None) for name in PATCH_LISTS)
