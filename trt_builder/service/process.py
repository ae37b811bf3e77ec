"""The host's side of the build process: start it, relay what it says, and see that nothing of it remains."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from ..backends.tensorrt_library import crash_remedy
from ..compiler.process.link import CHECK, WANT
from ..compiler.process.request import Request
from ..compiler.process.watchdog import patience
from ..core.errors import BuildFailed, StoreUnwritable, TRTBuilderError, UnsupportedModel
from ..core.records import to_json
from ..store import Store, partial
from .turns import Turns

LAUNCH = Path(__file__).parents[1] / "compiler" / "process" / "launch.py"
POLL_SECONDS = 0.05
MAX_OUTPUT = 20_000
_CUT_OFF = -2, -9, -15
"""The exit codes after SIGINT, SIGKILL and SIGTERM."""

log = logging.getLogger(__name__)


class Cancelled(Exception):
    pass


def run_child(
    task: str,
    request: Request,
    progress: Callable[[str, float], None],
    cancelled: threading.Event,
    turns: Turns,
    show_output: Callable[[str], None] = lambda text: None,
) -> None:
    store, limit = Store(Path(request.home)), patience()
    was_cut_off = False
    try:
        with store.staging() as staging:
            order, output = staging.folder / "order.json", staging.folder / "output.log"
            order.write_text(to_json({"task": task, "request": request}), encoding="utf-8")

            def written() -> str:
                return output.read_bytes()[-MAX_OUTPUT:].decode(errors="replace")

            def relay(stage: str, done: float) -> None:
                show_output(written())
                progress(stage, done)

            with output.open("wb") as errors:
                child = _start(order, errors)
            try:
                last_word = _converse(child, relay, cancelled, turns, limit)
            finally:
                turns.end()
                end_process(child)
                show_output(written())
            was_cut_off = not last_word and child.returncode in _CUT_OFF
            if "done" not in last_word:
                raise _failure(last_word, child.returncode, written())
    except OSError as error:
        raise StoreUnwritable.because(request.home, error) from error
    finally:
        for each in () if was_cut_off else (request, request.on_torch()):  # It may have fallen back.
            partial.discard(store.home, each.spec.name)
        store.tidy()  # The process may have ended while it was storing the engine.


def _environment() -> dict[str, str]:
    return dict(os.environ, PYTHONUTF8="1", TRT_BUILDER_SYS_PATH=json.dumps([str(path) for path in sys.path]))


def python_options() -> list[str]:
    """Return a child's options. An embedded Python ignores the environment, and the portable ComfyUI runs with -s."""
    return ["-X", "utf8", *["-s"] * sys.flags.no_user_site]


def _start(order: Path, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
    # Not multiprocessing: spawn would run the host's main again, and fork breaks CUDA.
    command = [sys.executable, *python_options(), str(LAUNCH), str(order)]
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=_environment(),
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise BuildFailed(f"The build process did not start ({error.strerror}). Check that memory is free.") from error


def _converse(
    child: Any, progress: Callable[[str, float], None], cancelled: threading.Event, turns: Turns, limit: int
) -> dict[str, Any]:
    messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(child.stdout, messages), daemon=True).start()
    waits, stage, silence = False, "starting", 0.0
    while not cancelled.is_set():
        if turns.grant():
            waits = False
            _reply(child, True)
        try:
            message = messages.get(timeout=POLL_SECONDS)
        except queue.Empty:
            silence += 0 if waits else POLL_SECONDS  # Not by the clock, which may run on while a laptop sleeps.
            if silence > limit:
                raise BuildFailed(
                    f"The build process hung for {limit} s while {stage}, and was ended. "
                    "Try again. On a slow machine, set TRT_BUILDER_TIMEOUT to more seconds."
                ) from None
            continue
        silence = 0.0
        if "stage" in message:
            stage = message["stage"]
            progress(stage, message["progress"])
        elif message.get("turn") == WANT:
            waits = True
            turns.want()
        elif message.get("turn") == CHECK:
            _reply(child, turns.is_undisturbed())
        elif "turn" in message:
            turns.end()
        else:
            if not message:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(5)
            return message
    raise Cancelled


def _reply(child: Any, answer: bool) -> None:
    with suppress(OSError):
        child.stdin.write(f"{json.dumps(answer)}\n".encode())
        child.stdin.flush()


def _read(lines: IO[bytes], messages: "queue.SimpleQueue[dict[str, Any]]") -> None:
    with lines:
        for line in lines:
            if line.startswith(b'{"'):  # A sitecustomize may print before the child takes over its output.
                with suppress(ValueError):
                    messages.put(json.loads(line))
    messages.put({})


def end_process(child: Any) -> None:
    """End a process with all that it has started. Windows deletes no file that one still has open."""
    others: list[psutil.Process] = []
    with suppress(psutil.Error):
        others = psutil.Process(child.pid).children(recursive=True) if child.returncode is None else []
    child.kill()
    child.wait()
    for process in others:
        with suppress(psutil.Error):
            process.kill()
    if sys.platform == "win32":  # Elsewhere nothing is gained, and a container may never reap them.
        psutil.wait_procs(others, timeout=10)
    with suppress(OSError):
        child.stdin.close()


def _failure(last_word: dict[str, Any], code: int, output: str) -> TRTBuilderError:
    log.info("TRT Builder: the build process wrote:\n%s", output)
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    if last_word.get("unsupported"):
        return UnsupportedModel(last_word["error"])
    if "error" in last_word:
        native = [line for line in lines if line.startswith(("[E]", "[TRT] [E]"))]
        return BuildFailed(" ".join([last_word["error"], *native[:1]]))
    said = f" Its last words: {lines[-1][:300]}" if lines else ""
    return BuildFailed(f"The build process died with exit code {code}. {crash_remedy()}{said}")
