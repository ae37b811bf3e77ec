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

    def wait_for_idle(self) -> bytes:
        """Wait until the host is idle. Returns a mark, which stays the same for as long as it stays so."""
        self.say(wants_idle=True)
        return self._replies.get()

    def undisturbed(self, measure: Callable[[], T]) -> T:
        """Repeat `measure` until the host was idle from its start to its end."""
        before = self.wait_for_idle()
        while True:
            result, after = measure(), self.wait_for_idle()
            if after == before:
                return result
            before = after

    def _listen(self, staging: Path) -> None:
        for line in self._in:
            self._replies.put(line)
        shutil.rmtree(staging, ignore_errors=True)
        os._exit(1)
