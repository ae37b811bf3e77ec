"""Real calls correct the tuner: for an engine that it has found slower, and for those of stages and video VAEs.

The tuner times the card alone. Their blocks can be short and many run once, so Python may take longer than that.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from ..core.lru import keep_recent
from ..core.profiles import CallShape
from ..cuda.timeline import ENGINE, PYTORCH, Timeline
from ..store import Manifest

_MAX_TRIALS = 256
_FIRST_TRY, _BACKOFF = 2, 8
_KEPT = 3
_LONG_CALL = 1.0
"""Seconds. The card decides such a call, so there the tuner's good verdict needs no costly try of PyTorch."""
_trials: dict[Hashable, "Trial"] = {}


class Trial:
    """One engine against PyTorch at one size. The side that is behind gets the 2nd image, the 4th, the 32nd..."""

    def __init__(self, device: torch.device, is_favoured: bool) -> None:
        """If the engine `is_favoured`, it leads until both sides are timed."""
        self._device, self._is_favoured, self._images, self._next_try = device, is_favoured, 0, _FIRST_TRY
        self._side, self._timeline, self._is_loaded = PYTORCH, Timeline(device), False
        self._seconds: dict[str, list[float]] = {}
        """The quickest call of each of a side's latest images. A stage has just one, which may have been disturbed."""

    @property
    def speedup(self) -> float | None:
        return min(self._seconds[PYTORCH]) / min(self._seconds[ENGINE]) if len(self._seconds) == 2 else None

    @property
    def is_on_the_engine(self) -> bool:
        return self._side == ENGINE

    @property
    def is_settled(self) -> bool:
        """Whether the side that leads keeps the next images, but for a rare try."""
        return self._images >= 2 * _FIRST_TRY or self._needs_no_try

    @property
    def _leads(self) -> bool:
        return self.speedup >= 1 if self.speedup else self._is_favoured

    @property
    def _needs_no_try(self) -> bool:
        return self._leads and self._is_favoured and min(self._seconds.get(ENGINE, [0])) > _LONG_CALL

    def next_image(self) -> None:
        calls = self._timeline.seconds()
        if calls and self.is_on_the_engine and not self._is_loaded:  # Its first call has loaded and checked it.
            calls, self._is_loaded = calls[1:], True
            if not calls:
                self._timeline = Timeline(self._device)
                return
        if calls:
            self._seconds[self._side] = [*self._seconds.get(self._side, ()), min(x.total() for x in calls)][-_KEPT:]
        self._images += 1
        if is_a_try := self._images == self._next_try:
            self._next_try *= 2 if self._images == _FIRST_TRY else _BACKOFF
        is_a_try &= not self._needs_no_try
        self._side, self._timeline = ENGINE if self._leads != is_a_try else PYTORCH, Timeline(self._device)

    def timing(self) -> AbstractContextManager[None]:
        """Time one call of the network, by the card's clock and without waiting for it."""
        return self._timeline.on(self._side)


def trial_of(engine: Manifest, call: CallShape, device: torch.device) -> Trial:
    key = engine.name, engine.written, replace(call, tokens=0)
    return keep_recent(_trials, key, _trials.get(key) or Trial(device, (engine.speedup or 0) >= 1), _MAX_TRIALS)
