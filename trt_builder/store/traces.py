"""The bounds on an engine's traces. The least recently used make room, and no patch keeps a host building for ever."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .catalog import Catalog
from .manifest import Trace

MAX_ALIKE = 16
"""Traces of one pattern of call that have read the same settings, from all hosts together."""
MAX_TRACES = 8 * MAX_ALIKE


def is_full(alike: Iterable[Trace], traces: Iterable[Trace], since: float) -> bool:
    """Tell whether a host that started at `since` may order no further trace like `alike`.

    It could only push out those that it has ordered itself, which it would then order again.
    """
    new_alike, new = (sum(trace.made >= since for trace in some) for some in (alike, traces))
    return new_alike >= MAX_ALIKE or new >= MAX_TRACES


def note_use(store: Catalog, name: str, trace: Trace) -> None:
    with suppress(OSError):
        _marks(store, name).mkdir(exist_ok=True)
        (_marks(store, name) / trace.id).touch()


def by_last_use(store: Catalog, name: str, traces: Iterable[Trace]) -> list[Trace]:
    """Return the traces with the one first that was used, or made, last."""

    def last_use(trace: Trace) -> float:
        with suppress(OSError):
            return max(trace.made, os.path.getmtime(_marks(store, name) / trace.id))
        return trace.made

    return sorted(traces, key=last_use, reverse=True)


def within_bounds(store: Catalog, name: str, traces: Sequence[Trace]) -> list[Trace]:
    """Return the traces that stay, in their order, and forget the uses of all others."""
    kept, counts = set[str](), Counter[object]()
    for trace in by_last_use(store, name, traces):
        counts[alike := (trace.example.pattern, trace.example.settings)] += 1
        if counts[alike] <= MAX_ALIKE and len(kept) < MAX_TRACES:
            kept.add(trace.id)
    for mark in _marks(store, name).glob("*"):
        if mark.name not in kept:
            mark.unlink(missing_ok=True)
    return [trace for trace in traces if trace.id in kept]


def _marks(store: Catalog, name: str) -> Path:
    """Return the folder with an empty file for each trace, last changed when that was last used."""
    return store.home / "engines" / name / "used"
