"""Leases of weights that the host itself brings to the card before each use, and to another address each time."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..core.errors import NotCoveredNow
from ..core.reasons import Code
from .layout import bindable
from .lease import Lease, Weights, stored, tables_of
from .resident import ResidentWeights


class MovingWeights(ResidentWeights):
    def lease(self, layers: Sequence[nn.Module]) -> Lease:
        return _MovingLease([layer for layer in layers if tables_of([layer])], self.device)

    def state(self, layers: Sequence[nn.Module]) -> Callable[[bool], Any]:
        tables = tables_of(layers)
        return lambda thorough: [(w.shape, w.dtype) for table in tables for w in table.values() if w is not None]


class _MovingLease(Lease):
    def __init__(self, layers: list[nn.Module], device: Any) -> None:
        self._layers, self._device = layers, device

    def held(self, unchanged: Hashable = None) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> Weights:
        weights = {layer: stored(layer) for layer in self._layers}
        if any(each.device != self._device for own in weights.values() for each in own.values()):
            raise NotCoveredNow(Code.OFFLOADED())
        return {layer: {name: bindable(each) for name, each in own.items()} for layer, own in weights.items()}
