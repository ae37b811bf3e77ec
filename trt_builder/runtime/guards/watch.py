"""Noticing any change to a network between two calls."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

METHODS = ("forward", "_forward", "_conv_forward", "__call__")

# Torch's own tables that a forward never reads. Comparing their contents would double the time of a look.
_IDLE = vars(nn.Module()).keys() - {"_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_CONTAINERS = (dict, list, set)


class Watch:
    """Remembers every attribute of every layer, and where each weight lies. It holds no weight alive."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = list(network.modules())
        self._classes = list({type(layer) for layer in self._layers})
        self._states = [vars(layer) for layer in self._layers]
        self._tables = weight_tables(self._layers)
        self._saved_states = list(map(_remember, self._states))
        self._hooks = [hooks for x in self._layers for hooks in (x._forward_hooks, x._forward_pre_hooks) if not hooks]
        self._saved, self._glanced = self._look(), self._glance()

    def moved(self) -> bool:
        """A quarter of the time of `changed`. It sees a weight that has moved, a new attribute and a new hook."""
        return any(self._hooks) or self._glance() != self._glanced

    def changed(self) -> bool:
        try:
            # Comparing whole dicts keeps the loop in C: this runs at every step, over thousands of layers.
            return self._states != self._saved_states or self._look() != self._saved
        except (RuntimeError, ValueError):  # An attribute now holds another tensor or array.
            return True

    def _glance(self) -> tuple[int, list[int]]:
        return sum(map(len, self._states)), addresses(self._tables)

    def _look(self) -> tuple[list[Any], ...]:
        weights = [weight for table in self._tables for weight in table.values() if weight is not None]
        return (
            list(map(type, self._layers)),
            [getattr(kind, name, None) for kind in self._classes for name in METHODS],
            # An address also tells the device: all of them share one address space.
            list(map(Tensor.data_ptr, weights)),
            list(map(Tensor.stride, weights)),
            [weight.dtype for weight in weights],
        )


def weight_tables(layers: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """The layers' own tables, so a weight that is replaced later shows in them."""
    return [layer._parameters for layer in layers if layer._parameters]


def addresses(tables: list[dict[str, Any]]) -> list[int]:
    return [weight.data_ptr() for table in tables for weight in table.values() if weight is not None]


def _remember(state: dict[str, Any]) -> dict[str, Any]:
    saved = dict(state)
    for name in state.keys() - _IDLE:
        value = state[name]
        # A copy of the parameters would keep replaced weights alive. `_look` sees those.
        if isinstance(value, _CONTAINERS) and not (name == "_parameters" and value):
            saved[name] = dict(value) if isinstance(value, dict) else value.copy()
    return saved
