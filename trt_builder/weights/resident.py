"""Leases of weights that lie on the card, and stay there."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import NotCovered
from ..core.host import Host
from ..core.reasons import Code
from .formats import is_packed, unpacked
from .layout import Layout, is_bindable
from .lease import Lease, Lender, Weights, stored, tables_of


class ResidentLease(Lease):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers, self._tables = layers, tables_of(layers)
        self._list = _plain_tensors_in(self._tables)
        self._unchanged: Hashable = None

    def fits(self) -> bool:
        return True

    def held(self, unchanged: Hashable = None) -> AbstractContextManager[None]:
        if unchanged is None or unchanged != self._unchanged:  # A patch may replace a weight between two pieces.
            self.addresses, self._unchanged = hash(tuple(map(Tensor.data_ptr, self._list()))), unchanged
        return nullcontext()

    def weights(self) -> Weights:
        return {layer: stored(layer) for layer in self._layers}

    def installer(self) -> Callable[[], AbstractContextManager[None]]:
        packed = any(is_packed(weight) for table in self._tables for weight in table.values() if weight is not None)
        return super().installer() if packed else nullcontext


class ResidentWeights(Lender):
    def __init__(self, host: Host, device: torch.device) -> None:
        self.host, self.device, self._layout = host, device, Layout()

    def lease(self, layers: Sequence[nn.Module]) -> Lease:
        layers = [layer for layer in layers if tables_of([layer])]
        here = [layer for layer in layers if self._is_here(layer)]
        self._layout.arrange(here)
        if len(here) == len(layers) and all(is_bindable(w) for layer in layers for w in stored(layer).values()):
            return ResidentLease(layers)
        return self._of_absent(layers)

    def state(self, layers: Sequence[nn.Module]) -> Callable[[bool], Any]:
        listed = _plain_tensors_in(tables_of(layers))
        turned = [at for at, weight in enumerate(listed()) if weight.ndim == 4]

        def look(thorough: bool) -> Any:
            if saved := self._layout.take_turned_back():  # They keep their addresses, so the graphs stay.
                self._layout.arrange(filter(self._is_here, saved))
            weights = listed()
            # An address also tells the device: all of them share one address space.
            found = list(map(Tensor.data_ptr, weights)), [weights[at].stride() for at in turned if at < len(weights)]
            return (found, list(map(Tensor.stride, weights)), [each.dtype for each in weights]) if thorough else found

        return look

    def restore(self) -> None:
        self._layout.restore()

    @property
    def is_restored(self) -> bool:
        return self._layout.is_restored

    def _is_here(self, layer: nn.Module) -> bool:
        return not self.host.patches_at_use(layer) and all(w.device == self.device for w in stored(layer).values())

    def _of_absent(self, layers: Sequence[nn.Module]) -> Lease:
        raise NotCovered(Code.OFFLOADED())


def _plain_tensors_in(tables: list[dict[str, Any]]) -> Callable[[], list[Tensor]]:
    """Return a function that lists the tensors. It runs at every step, so it unpacks only what is packed."""

    def listed() -> list[Tensor]:
        return [weight for table in tables for weight in table.values() if weight is not None]

    if any(map(is_packed, listed())):
        return lambda: [each for weight in listed() for each in unpacked("a weight", weight).values()]
    return listed
