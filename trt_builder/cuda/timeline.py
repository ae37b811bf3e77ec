"""Where an image's time goes, by the card's clock. Python never waits for the card on its account."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

ENGINE, CALL_OUTS, PYTORCH = KINDS = "engine", "call_outs", "pytorch"
_MAX_MARKS = 4096


class Untimed:
    def on(self, kind: str) -> AbstractContextManager[None]:
        """Meanwhile, time counts for this kind of work. The outermost use spans one call of the network."""
        return nullcontext()


class Timeline(Untimed):
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._kinds: list[str] = []
        self._marks: list[tuple[Any, str | None]] = []
        self._calls: list[Counter[str]] = [Counter()]

    @contextmanager
    def on(self, kind: str) -> Iterator[None]:  # type: ignore[override]
        self._kinds.append(kind)
        self._mark()
        try:
            yield
        finally:
            self._kinds.pop()
            self._mark()

    def seconds(self) -> list[Counter[str]]:
        """Return each call's seconds by kind. Any thread may ask, once the image has ended."""
        with self._lock:
            self._add_up(len(self._marks))
            return [call for call in self._calls if call]

    def _mark(self) -> None:
        stamp: Any = time.perf_counter()
        if self._device.type == "cuda":
            stamp = torch.cuda.Event(enable_timing=True)
            stamp.record(torch.cuda.current_stream(self._device))
        self._marks.append((stamp, self._kinds[-1] if self._kinds else None))
        if len(self._marks) > _MAX_MARKS:
            self._add_up(_MAX_MARKS // 2)

    def _add_up(self, count: int) -> None:
        marks = self._marks[:count]
        if marks[1:] and self._device.type == "cuda":
            marks[-1][0].synchronize()
        for (start, kind), (end, _) in itertools.pairwise(marks):
            if kind is None:
                self._calls.append(Counter())
            else:
                self._calls[-1][kind] += end - start if type(end) is float else start.elapsed_time(end) / 1000  # type: ignore[assignment]
        del self._marks[: max(0, len(marks) - 1)]
