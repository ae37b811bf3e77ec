"""The lease: a host hands over the weights of some layers, with LoRAs merged, and gets them back."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.reasons import Reason
from .formats import UnknownFormat, format_of, settings_of, unpacked
from .formats.plain import Settings

Weights = dict[nn.Module, dict[str, Tensor]]
"""For each layer, its plain tensors by name, on the card and laid out as plans read them."""


class Lease(ABC):
    """A loan of some layers' weights, made once and held for each use. In between, it keeps no weight alive."""

    addresses: Hashable = None
    """Equal for uses in which each weight lies where it did. None if some were made for this use alone."""
    streamed = 0
    """The bytes that had to be brought to the card for this use."""
    plain_settings: Mapping[str, Any] = {}
    """The attributes with which the host's layers compute from their own weights, as those are."""

    def fits(self) -> bool:
        """Tell whether all of the weights can stay on the card at once."""
        return False

    @abstractmethod
    def held(self, unchanged: Hashable = None) -> AbstractContextManager[None]:
        """Meanwhile, work that is queued may read the weights. `unchanged` is `UNetCall.frozen`."""

    @abstractmethod
    def weights(self) -> Weights:
        """Return the weights, only while the lease is held."""

    def installer(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a function that makes contexts in which the host's own layers compute with these weights."""
        return functools.partial(installed, self.weights(), self.plain_settings)

    @contextmanager
    def in_layers(self) -> Iterator[None]:
        """Hold and install the weights, for work that is run once and not captured."""
        with torch.inference_mode(), self.held(), self.installer()():
            yield


class Lender(ABC):
    """Gives the leases for one network. Only it knows how the host keeps that network's weights."""

    bookkeeping: frozenset[str] = frozenset()
    """The attributes that the host notes on layers as it moves their weights."""
    patch_lists: frozenset[str] = frozenset()
    """Those that hold what it does to weights at each use. Leased weights have had that done."""

    @abstractmethod
    def lease(self, layers: Sequence[nn.Module]) -> Lease:
        """Return a lease. Raises NotCovered if the layers' weights cannot be had."""

    @abstractmethod
    def state(self, layers: Sequence[nn.Module]) -> Callable[[bool], Any]:
        """Return a look, thorough or quick, whose result stays equal for as long as leases of `layers` hold."""

    def dtype_of(self, layer: nn.Module, name: str, weight: Tensor) -> torch.dtype:
        """Return what a lease will give one of a layer's `stored` tensors in."""
        return weight.dtype

    def end_call(self, graphs_remain: bool) -> None:  # noqa: B027
        """Note that the network's call is over."""

    def end_image(self, network: nn.Module) -> None:  # noqa: B027
        """Note that the image is over, perhaps by an error."""

    @abstractmethod
    def restore(self) -> None:
        """Give the host's weights their former layout."""

    @property
    @abstractmethod
    def is_restored(self) -> bool:
        """Whether `restore` has nothing to do."""


def tables_of(layers: Sequence[nn.Module]) -> list[dict[str, Any]]:
    """Return the layers' own tables, so that a weight or a buffer that is replaced later shows in them."""
    return [table for layer in layers for table in (layer._parameters, layer._buffers) if table]


def stored(layer: nn.Module) -> dict[str, Tensor]:
    """Return a layer's own parameters and buffers as plain tensors, wherever they lie."""
    own = (*layer._parameters.items(), *layer._buffers.items())
    return {key: each for name, weight in own if weight is not None for key, each in unpacked(name, weight).items()}


def why_unreadable(layer: nn.Module) -> Reason | None:
    """Return None if plans know the format of a layer's own tensors. Raises NotCovered for damaged ones."""
    try:
        settings_of(layer, stored(layer))
    except UnknownFormat as error:
        return error.reason
    return None


@contextmanager
def installed(weights: Weights, settings: Mapping[str, Any]) -> Iterator[None]:
    saved = []
    try:
        for layer, own in weights.items():
            state = vars(layer)
            changes = {**settings, "_parameters": state["_parameters"] | own}
            if "_full_precision_mm" in state:  # Its own forward would fetch other weights.
                changes["forward"] = functools.partial(_product, own, settings_of(layer, own))
            saved.append((state, changes.keys(), {name: state[name] for name in changes if name in state}))
            state.update(changes)
        yield
    finally:
        for state, names, before in saved:
            state.update(before)
            for name in names - before.keys():
                del state[name]


def _product(own: dict[str, Tensor], settings: Settings, x: Tensor) -> Tensor:
    return format_of(own["weight"].dtype, settings).linear(x, own, own.get("bias"), False, settings)
