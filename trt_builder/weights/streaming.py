"""Leases of weights that the host keeps in RAM, or patches at each use."""

import operator
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import NotCovered
from ..core.host import Host
from ..core.reasons import Code
from .formats import is_plain
from .layout import bindable
from .lease import Lease, Weights, stored
from .prefetcher import WeightPrefetcher
from .resident import ResidentWeights


class StreamedWeights(ResidentWeights):
    """The lender for a host that loads a model in part. What it has put on the card is lent as it lies."""

    plain_settings: Mapping[str, Any] = {}

    def __init__(self, host: Host, device: torch.device) -> None:
        super().__init__(host, device)
        self.prefetcher = WeightPrefetcher(device)

    @abstractmethod
    def patched(self, layer: nn.Module) -> dict[str, Tensor]:
        """Return the weights of a layer that the host patches at each use, as it would compute with them."""

    def merges(self, layer: nn.Module) -> bool:
        """Tell whether such a layer can travel as it is stored, and get its patches from `merged`."""
        return False

    def merged(self, layer: nn.Module, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a layer's weights with its LoRAs, in the same formats. `own` is on the card, and stays as it is."""
        return own

    def kept(self, layer: nn.Module) -> dict[str, Tensor]:
        """Return what `merged` gave for a layer, if that has been kept in RAM and still holds."""
        return {}

    def end_call(self, graphs_remain: bool) -> None:
        self.prefetcher.finish(keep_slots=graphs_remain)

    def end_image(self, network: nn.Module) -> None:
        self.prefetcher.fall_in_line()

    def _of_absent(self, layers: Sequence[nn.Module]) -> Lease:
        return StreamedLease(self, layers)


class StreamedLease(Lease):
    def __init__(self, lender: StreamedWeights, layers: Sequence[nn.Module]) -> None:
        self._lender, self.plain_settings = lender, lender.plain_settings
        at_use = [layer for layer in layers if lender.host.patches_at_use(layer)]
        self._merged = [layer for layer in at_use if lender.merges(layer)]
        self._patched = [layer for layer in at_use if layer not in self._merged]
        self._plain = [layer for layer in layers if layer not in self._patched]
        if not all(is_plain(w.dtype) for layer in self._patched for w in stored(layer).values()):
            raise NotCovered(Code.PATCHED_AT_USE())
        self._weights: Weights = {}

    @contextmanager
    def held(self, unchanged: Hashable = None) -> Iterator[None]:
        lender = self._lender
        kept = {layer: lender.kept(layer) for layer in self._merged}
        to_merge = [layer for layer in self._merged if not kept[layer]]
        weights = {layer: kept.get(layer) or stored(layer) for layer in self._plain}
        weights |= {layer: stored(layer) | lender.patched(layer) for layer in self._patched}
        given = [weight for own in weights.values() for weight in own.values()]
        absent = [weight for weight in given if weight.device != lender.device]
        brought = iter(lender.prefetcher.bring(absent))
        arrived = [weight if weight.device == lender.device else next(brought) for weight in given]
        laid_out = list(map(bindable, arrived))
        capturable = not (self._patched or to_merge) and all(map(operator.is_, laid_out, arrived))
        self.addresses = tuple(map(Tensor.data_ptr, arrived)) if capturable else None
        self.streamed, each = sum(weight.nbytes for weight in absent), iter(laid_out)
        self._weights = {layer: {name: next(each) for name in own} for layer, own in weights.items()}
        try:
            self._weights |= {layer: lender.merged(layer, self._weights[layer]) for layer in to_merge}
            yield
        finally:
            self._weights = {}

    def weights(self) -> Weights:
        return self._weights
