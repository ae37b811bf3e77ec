"""The frames that a causal block keeps from one chunk for the next, as an argument and a result of its call.

Wan's blocks keep them in a list that all share, and LTX's on their layers, by thread.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Kept = tuple[tuple[Any, ...] | None, tuple[Any, ...]]
"""A block's entries of the shared list, and the state of each of its layers that has any."""

_LIST, _PLACE, _STATE = "feat_cache", "feat_idx", "temporal_cache_state"
_MAX_ENTRIES = 4
_entries: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


class Caches:
    """The caches of one block, for one of the host's calls."""

    def __init__(self, block: nn.Module, given: dict[str, Any]) -> None:
        """The list is taken out of `given`, the call's arguments by name."""
        self._block, self._tables = block, _tables_of(block)
        self._list, self._place = given.pop(_LIST, None), given.pop(_PLACE, None)

    @property
    def are_known(self) -> bool:
        """The first chunk finds the list empty, and shows how many entries are a block's."""
        if self._list is None or self._place is None:
            return self._list is None
        return self._block in _entries or all(each is None for each in self._list[self._place[0] :])

    def take(self) -> Kept:
        """Take what the block has kept. Its layers are left without state, so guards find them the same each time."""
        states = tuple(table.pop(threading.get_ident(), None) for table in self._tables)
        if self._list is None:
            return None, states
        own = self._list[self._place[0] :][: _entries.get(self._block, 0)]
        return (tuple(own) if any(each is not None for each in own) else ()), states

    def put(self, kept: Kept) -> None:
        entries, states = kept
        _set(self._tables, states)
        if entries is not None:
            start, _entries[self._block] = self._place[0], len(entries)
            self._list[start : start + len(entries)] = entries
            self._place[0] += len(entries)


@contextmanager
def lent(block: nn.Module, kept: Kept, after: list[Kept]) -> Iterator[dict[str, Any]]:
    """Meanwhile the block finds `kept` where it looks for it, given these arguments. `after` gets what it leaves."""
    (entries, states), tables = kept, _tables_of(block)
    own, place = [*(entries or ()), *[None] * _MAX_ENTRIES], [0]
    _set(tables, states)
    try:
        yield {} if entries is None else {_LIST: own, _PLACE: place}
    finally:
        left = tuple(table.pop(threading.get_ident(), None) for table in tables)
    after.append((None if entries is None else tuple(own[: place[0]]), left))


def _tables_of(block: nn.Module) -> list[dict[int, Any]]:
    return [vars(layer)[_STATE] for layer in block.modules() if _STATE in vars(layer)]


def _set(tables: list[dict[int, Any]], states: tuple[Any, ...]) -> None:
    for table, state in zip(tables, states, strict=True):
        if state is not None:
            table[threading.get_ident()] = state
