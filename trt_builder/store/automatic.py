"""Engines that a loader ordered by itself. They are bounded, and the least recently used go first."""

import os
from contextlib import suppress
from pathlib import Path

from ..core.settings import number
from .catalog import Catalog

MARK = "automatic"
"""An empty file in the engine's folder, last changed when the engine was last used."""
MAX_ENGINES = 64
DEFAULT_MB = 2000


def mark_of(store: Catalog, name: str) -> Path:
    return store.home / "engines" / name / MARK


def note_use(store: Catalog, name: str) -> None:
    with suppress(OSError):
        os.utime(mark_of(store, name))


def last_use(store: Catalog, name: str) -> float:
    """Return when an engine was last used, or if it is not automatic, written."""
    return max(path.stat().st_mtime for path in mark_of(store, name).parent.iterdir())


def surplus(store: Catalog, newest: str) -> list[str]:
    """Return the automatic engines beyond the bounds. `newest` stays, or the loader would order it again."""
    marked = []
    for engine in store.summaries()[0]:
        with suppress(OSError):
            marked.append(
                (engine.name == newest, mark_of(store, engine.name).stat().st_mtime, engine.name, engine.size)
            )
    room, names = number("TRT_BUILDER_AUTO_MB", DEFAULT_MB) * 10**6, []
    for count, (_, _, name, size) in enumerate(sorted(marked, reverse=True)):
        room -= size
        if name != newest and (room < 0 or count >= MAX_ENGINES):
            names.append(name)
    return names
