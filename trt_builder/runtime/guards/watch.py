"""Noticing any change to some layers between two calls."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...weights.lease import Lender

METHODS = ("forward", "_forward", "_conv_forward", "__call__")
_TABLES = ("_parameters", "_buffers")
# Torch's own attributes that a forward never reads. Comparing them would double the time of a look.
_IDLE = vars(nn.Module()).keys() - {*_TABLES, "_modules", "_forward_hooks", "_forward_pre_hooks", "training"}


class Watch:
    """Remembers every attribute of every layer, and what the lender needs of their weights. It holds none alive."""

    def __init__(self, layers: Sequence[nn.Module], lender: Lender) -> None:
        self._layers, self._ignored = layers, _IDLE | lender.bookkeeping
        self._classes = list({type(layer) for layer in layers})
        self._states = [vars(layer) for layer in layers]
        self._sizes, self._names = list(map(len, self._states)), self._watched_names()
        self._getters = [operator.itemgetter(*names) for names in self._names]
        self._values = [
            tuple(_remember(name, state[name]) for name in names)
            for state, names in zip(self._states, self._names, strict=True)
        ]
        self._hooks = [hooks for x in layers for hooks in (x._forward_hooks, x._forward_pre_hooks) if not hooks]
        self._weights = lender.state(layers)
        self._saved = {False: self._weights(False), True: self._look()}

    def changed(self, thorough: bool = True) -> bool:
        """A look that is not thorough takes a quarter of the time. It sees moved weights, new attributes and hooks."""
        if (sizes := list(map(len, self._states))) != self._sizes:
            if self._watched_names() != self._names:
                return True
            self._sizes = sizes
        if not thorough:
            return any(self._hooks) or self._weights(False) != self._saved[False]
        try:
            # Comparing whole tuples keeps the loop in C: this runs at every step, over thousands of layers.
            values = [get(state) for get, state in zip(self._getters, self._states, strict=True)]
            return values != self._values or self._look() != self._saved[True]
        except (RuntimeError, ValueError, KeyError):  # An attribute is gone, or holds another tensor or array.
            return True

    def _watched_names(self) -> list[set[str]]:
        return [state.keys() - self._ignored for state in self._states]

    def _look(self) -> tuple[Any, ...]:
        methods = [getattr(kind, name, None) for kind in self._classes for name in METHODS]
        return list(map(type, self._layers)), methods, self._weights(True)


def _remember(name: str, value: Any) -> Any:
    if name in _TABLES and value:  # A copy would keep replaced weights alive. The lender's look sees those.
        return value
    return dict(value) if isinstance(value, dict) else value.copy() if isinstance(value, list | set) else value
