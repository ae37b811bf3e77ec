"""The build process's line to the host."""

import json
import os
import queue
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
WANT, CHECK, END = "want", "check", "end"


class Disturbed(BaseException):
    """The host has taken the card back. It is no Exception, so that no tactic is blamed for it."""


class Link:
    """Takes over the process's standard input and output. When the host goes, the process goes too."""

    def __init__(self, staging: Path) -> None:
        self._out = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        # On Windows, a read that is pending on the real standard input blocks the loading of libraries.
        self._in = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(staging,), daemon=True).start()

    def say(self, **message: Any) -> None:
        print(json.dumps(message), file=self._out, flush=True)

    def progress(self, stage: str, done: float) -> None:
        self.say(stage=stage, progress=done)

    def in_a_turn(self, work: Callable[[], T], tidy: Callable[[], None]) -> T:
        """Run work once the host leaves the card to us, and again if it is `Disturbed`. `tidy` ends each attempt."""
        while True:
            self._ask(WANT)
            try:
                return work()
            except Disturbed:
                pass
            finally:
                tidy()

    def require_the_turn(self) -> None:
        """Raise if the host has used the card since the turn began. What was timed since the last call is void."""
        if not self._ask(CHECK):
            raise Disturbed

    def end_turns(self) -> None:
        self.say(turn=END)

    def _ask(self, question: str) -> bool:
        self.say(turn=question)
        return json.loads(self._replies.get())

    def _listen(self, staging: Path) -> None:
        for line in self._in:
            self._replies.put(line)
        shutil.rmtree(staging, ignore_errors=True)
        os._exit(1)
