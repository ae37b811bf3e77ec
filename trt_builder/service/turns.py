"""When the tuner may time things on the card: while the host is idle, or in a pause before one of its images."""

import math
import threading
import time
from collections.abc import Callable

QUIET_SECONDS = 1.0
SHARE = 0.02
"""Of the time for which the host is busy, pauses may take this much."""
SHORTEST_PAUSE = 2.0


class Turns:
    """The host's side. The job's thread relays what the tuner asks, and a thread that makes images calls `pause`."""

    def __init__(
        self,
        host_is_busy: Callable[[], bool] = lambda: False,
        must_wait: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """While `must_wait`, others use the card whom no pause would stop."""
        self._host_is_busy, self._must_wait, self._clock = host_is_busy, must_wait, clock
        self._lock, self._running = threading.RLock(), threading.Event()
        self._running.set()
        self._looked = self._disturbed = clock()
        self._began: float | None = None
        self._is_wanted, self._last_turn, self._deadline = False, 0.0, 0.0
        self._credit, self._least_pause = 0.0, SHORTEST_PAUSE

    def want(self) -> None:
        """Note that the tuner has ended its turn, and waits for the next."""
        with self._lock:
            if self.is_undisturbed():
                self._last_turn, self._least_pause = self._clock() - (self._began or 0), SHORTEST_PAUSE
            self._is_wanted, self._began = True, None

    def grant(self) -> bool:
        """Tell whether a turn begins now. Call it often: a busy host is seen, and earns credit, only here."""
        with self._lock:
            now = self._look()
            if self._is_wanted and self._is_paused and now + self._last_turn > self._deadline:
                self._running.set()
            elif self._is_wanted and (self._is_paused or now - self._disturbed >= QUIET_SECONDS):
                self._is_wanted, self._began, self._last_turn = False, now, 0.0
                return True
            return False

    def is_undisturbed(self) -> bool:
        """Tell whether the tuner has had the card to itself since its turn began."""
        with self._lock:
            self._look()
            return self._began is not None and self._disturbed <= self._began

    def end(self) -> None:
        with self._lock:
            self._is_wanted, self._began = False, None
            self._running.set()

    def pause(self, settle: Callable[[], object], poll: Callable[[], None], until_done: bool = False) -> None:
        """Lend the card to a tuner that waits, for as long as the credit lasts. `settle` ends the work on it."""
        with self._lock:
            started, self._last_turn = self._look(), 0.0
            may = until_done or self._credit >= self._least_pause
            if not (may and self._is_wanted) or self._is_paused or self._must_wait():
                return
            settle()
            self._deadline = math.inf if until_done else started + self._credit
            self._least_pause *= 1 if until_done else 2  # That stays if no turn fits into this pause.
            self._running.clear()
        try:
            while self._clock() < self._deadline and not self._must_wait() and not self._running.wait(0.01):
                poll()
        finally:
            with self._lock:
                self._looked = self._disturbed = self._clock()
                self._credit -= 0 if until_done else self._looked - started
                self._began = None
                self._running.set()

    @property
    def _is_paused(self) -> bool:
        return not self._running.is_set()

    def _look(self) -> float:
        now, is_busy = self._clock(), not self._is_paused and self._host_is_busy()
        self._credit += SHARE * (now - self._looked) * is_busy
        self._looked, self._disturbed = now, now if is_busy or self._must_wait() else self._disturbed
        return now
