"""The engines that are in memory. All networks share them, so a ControlNet or a new LoRA loads no plan again."""

import threading
import weakref
from collections.abc import Hashable

import torch

from ..core.lru import keep_recent
from ..cuda.graphs import LOCK
from ..store import Manifest, Store
from .engine import Engine

MAX_ENGINES = 4
# A changed workflow drops its loader just before it makes the next one.
LINGER_SECONDS = 30

_everyones: weakref.WeakValueDictionary[Hashable, Engine] = weakref.WeakValueDictionary()


class LoadedEngines:
    """The engines that one network has used last. An engine is freed when no network holds it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[Hashable, Engine] = {}
        weakref.finalize(self, _linger, self._held).atexit = False

    def get(self, manifest: Manifest, store: Store) -> Engine:
        key = store.home, manifest.name, manifest.written, self._device
        engine = _everyones[key] = _everyones.get(key) or Engine.open(manifest, store, self._device)
        return keep_recent(self._held, key, engine, MAX_ENGINES)

    def clear(self) -> None:
        self._held.clear()


def _linger(held: dict[Hashable, Engine]) -> None:
    def drop() -> None:
        with LOCK:
            held.clear()

    if held:
        timer = threading.Timer(LINGER_SECONDS, drop)
        timer.daemon = True
        timer.start()
