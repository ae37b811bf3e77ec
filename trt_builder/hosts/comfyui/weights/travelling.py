"""Paged layers for which the card has no room. They travel at each use: from pinned RAM, or by the host's cast."""

import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ....weights.kept import Keeper
from ....weights.lease import Weights
from ....weights.prefetcher import WeightPrefetcher
from ..private_api import PINNED_RAM, missing
from .casts import Casts, has_loras, named
from .classic import patches_at_use
from .pinned import KEPT, PagedCopy, announce_transfers, pin_of


class TravellingLayers:
    """Serves one network."""

    def __init__(self, casts: Casts, device: torch.device, loras: Callable[[], Hashable]) -> None:
        """`loras` returns what stands for those that the host has loaded."""
        self._casts, self._device, self._loras = casts, device, loras
        self.prefetcher = WeightPrefetcher(device)
        self._keeper = Keeper(self.prefetcher)
        self._originals: dict[Any, tuple[Hashable, Tensor, dict[str, Tensor]]] = {}
        """Views of the host's own copies in pinned RAM, each after its version and its memory."""

    def bring(self, layers: list[Any], stack: ExitStack) -> tuple[Weights, bool]:
        """Return their weights until `stack` closes, and whether those will lie in the same place the next time."""
        announce_transfers(self._device)
        in_ram = {layer: own for layer in layers if (own := self._in_ram(layer))}
        arrived = iter(self.prefetcher.bring([each for own in in_ram.values() for each in own.values()]))
        weights = {layer: {name: next(arrived) for name in own} for layer, own in in_ram.items()}
        others = [layer for layer in layers if layer not in in_ram]
        return weights | (self._by_the_host(others, stack) if others else {}), not others

    def _in_ram(self, layer: Any) -> dict[str, Tensor]:
        """Return a layer's weights, if they lie in pinned RAM as the card computes with them."""
        from comfy.memory_management import interpret_gathered_like

        if vars(layer).get("_prefetch") or patches_at_use(layer) or missing(PINNED_RAM):
            return {}
        if has_loras(layer):
            return vars(layer)[KEPT].weights(self._version(layer)) if KEPT in vars(layer) else {}
        if (pin := pin_of(layer)) is None:
            return {}
        version, known = self._version(layer), self._originals.get(layer)
        if known is None or known[0] != version or known[1] is not pin:
            as_stored = self._casts.arrives_as_stored(layer)
            own = named(*interpret_gathered_like([layer.weight, layer.bias], pin)) if as_stored else {}
            known = self._originals[layer] = version, pin, own
        return known[2]

    def _by_the_host(self, layers: list[Any], stack: ExitStack) -> Weights:
        started, merged = time.perf_counter(), [x for x in layers if has_loras(x) and not patches_at_use(x)]
        copies = {x: vars(x).get(KEPT) or vars(x).setdefault(KEPT, PagedCopy(x)) for x in merged}
        ours = set(filter(self._casts.is_ours_to_merge, merged))
        once = {layer for layer, copy in copies.items() if copy.memory is not None}
        resolve = stack.enter_context(self._casts.of(layers, ours, once))
        weights = {layer: named(*resolve(layer)) for layer in layers}
        seconds = (time.perf_counter() - started) / len(layers)
        for layer, copy in copies.items():
            self._keeper.offer(copy, self._version(layer), weights[layer], seconds)
        return weights

    def _version(self, layer: Any) -> Hashable:
        """Return what changes with a layer's LoRAs, and if a node replaces its weight."""
        return self._loras(), *map(id, layer._parameters.values())
