"""Noticing any change to some layers between two calls."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ...weights.lease import Lender

METHODS = ("forward", "_forward", "_conv_forward", "__call__")
_TABLES = ("_parameters", "_buffers")
# Torch's own attributes that a forward never reads. Comparing them would double the time of a look.
_IDLE = vars(nn.Module()).keys() - {*_TABLES, "_modules", "_forward_hooks", "_forward_pre_hooks", "training"}
Ignores = Callable[[nn.Module, str], bool]
"""Tells an attribute of a layer that may change freely."""


class Watch:
    """Remembers the attributes of some layers, and what the lender needs of their weights. It holds none alive."""

    def __init__(self, layers: Sequence[nn.Module], lender: Lender, ignores: Ignores | None = None) -> None:
        self._layers, self._ignored, self._ignores = layers, _IDLE | lender.bookkeeping, ignores
        self._classes = list({type(layer) for layer in layers})
        self._states = [vars(layer) for layer in layers]
        self._outline, self._names = self._outline_now(), self._watched_names()
        self._getters = [operator.itemgetter(*names) for names in self._names]
        self._values = [
            tuple(_remember(name, state[name]) for name in names)
            for state, names in zip(self._states, self._names, strict=True)
        ]
        self._hooks = [hooks for x in layers for hooks in (x._forward_hooks, x._forward_pre_hooks) if not hooks]
        self._weights = lender.state(layers)
        self._saved = {False: self._weights(False), True: self._look()}

    def changed(self, thorough: bool = True) -> bool:
        """Tell whether anything has changed. A quick look sees only moved weights, new attributes and hooks."""
        if (outline := self._outline_now()) != self._outline:
            if self._watched_names() != self._names:
                return True
            self._outline = outline
        if not thorough:
            return any(self._hooks) or self._weights(False) != self._saved[False]
        try:
            # Comparing whole tuples keeps the loop in C: this runs at every step, over thousands of layers.
            values = [get(state) for get, state in zip(self._getters, self._states, strict=True)]
            return values != self._values or self._look() != self._saved[True]
        except (RuntimeError, ValueError, KeyError):  # An attribute is gone, or holds another tensor or array.
            return True

    def _watched_names(self) -> list[set[str]]:
        names = [state.keys() - self._ignored for state in self._states]
        if ignores := self._ignores:
            return [{x for x in own if not ignores(layer, x)} for layer, own in zip(self._layers, names, strict=True)]
        return names

    def _outline_now(self) -> list[Any]:
        """Return what changes with a new attribute, also if an ignored one has gone meanwhile."""
        return [*map(len, self._states), *(map(next, map(reversed, self._states)) if self._ignores else ())]

    def _look(self) -> tuple[Any, ...]:
        methods = [getattr(kind, name, None) for kind in self._classes for name in METHODS]
        return list(map(type, self._layers)), methods, self._weights(True)


def _remember(name: str, value: Any) -> Any:
    if name in _TABLES and value:  # A copy would keep replaced weights alive. The lender's look sees those.
        return value
    return dict(value) if isinstance(value, dict) else value.copy() if isinstance(value, list | set) else value
