"""How long real work takes the card, without Python waiting for it."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..core.lru import keep_recent

_MAX_KEYS = 256
_FORGETTING = 1.05


class CardTimes:
    """Keeps the least of some work's recent times. Where the card waits for Python, that is Python's time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: dict[Hashable, tuple[Any, Any]] = {}
        self._ms: dict[Hashable, float] = {}

    @contextmanager
    def timing(self, key: Hashable) -> Iterator[None]:
        """Time the work that is queued meanwhile, unless an earlier run of it is still under way."""
        if self._device.type != "cuda" or key in self._pending:
            yield
            return
        stream = torch.cuda.current_stream(self._device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        keep_recent(self._pending, key, (start, stream.record_event(torch.cuda.Event(enable_timing=True))), _MAX_KEYS)

    def ms(self, key: Hashable) -> float | None:
        if key in self._pending and self._pending[key][1].query():
            start, end = self._pending.pop(key)
            least = min(_FORGETTING * self._ms.get(key, math.inf), start.elapsed_time(end))
            keep_recent(self._ms, key, least, _MAX_KEYS)
        return self._ms.get(key)
