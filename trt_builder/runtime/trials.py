"""Real steps correct the tuner, where that has found an engine slower than PyTorch."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from ..core.lru import keep_recent
from ..core.profiles import CallShape
from ..cuda.timeline import ENGINE, PYTORCH, Timeline
from ..store import Manifest

_MAX_TRIALS = 256
_BACKOFF = 8
_trials: dict[Hashable, "Trial"] = {}


class Trial:
    """One engine against PyTorch at one size. The side that is behind gets the 2nd image, the 16th, the 128th..."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._images, self._next_try = device, 0, 2
        self._side, self._timeline, self._is_loaded = PYTORCH, Timeline(device), False
        self._seconds: dict[str, float] = {}
        """The quickest call of each side's latest image."""

    @property
    def speedup(self) -> float | None:
        return self._seconds[PYTORCH] / self._seconds[ENGINE] if len(self._seconds) == 2 else None

    @property
    def is_on_the_engine(self) -> bool:
        return self._side == ENGINE

    def next_image(self) -> None:
        calls = self._timeline.seconds()
        if calls and self.is_on_the_engine and not self._is_loaded:  # Its first call has loaded and checked it.
            calls, self._is_loaded = calls[1:], True
            if not calls:
                self._timeline = Timeline(self._device)
                return
        if calls:
            self._seconds[self._side] = min(call.total() for call in calls)
        self._images += 1
        is_a_try, leads = self._images == self._next_try, (self.speedup or 0) >= 1
        self._next_try *= _BACKOFF if is_a_try else 1
        self._side, self._timeline = ENGINE if leads != is_a_try else PYTORCH, Timeline(self._device)

    def timing(self) -> AbstractContextManager[None]:
        """Time one call of the network, by the card's clock and without waiting for it."""
        return self._timeline.on(self._side)


def trial_of(engine: Manifest, call: CallShape, device: torch.device) -> Trial:
    key = engine.name, engine.written, replace(call, tokens=0)
    return keep_recent(_trials, key, _trials.get(key) or Trial(device), _MAX_TRIALS)
