"""Engines that are on their way: what was ordered, and the parts that are finished.

Other workers join such an order, and a build that was cut off goes on from its parts.
"""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.errors import EngineError
from ..core.reasons import Code
from ..core.records import digest
from ..core.sources import TRACER
from .files import write_atomically
from .manifest import Example, Manifest, Spec, Trace
from .staging import StagingDir

KEPT_SECONDS = 7 * 24 * 3600
_ORDER = "order.json"


def folders(home: Path) -> list[StagingDir]:
    return [StagingDir(path) for path in sorted(home.glob(f"partial/{'[0-9a-f]' * 8}"))]


@contextmanager
def keeping(home: Path, engine: str) -> Iterator[StagingDir]:
    """Give an engine's folder to write into. A failure to do so costs only time, and is ignored."""
    with suppress(OSError):
        _folder_of(home, engine).mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        yield StagingDir(_folder_of(home, engine))


def note_order(home: Path, spec: Spec, examples: Sequence[Example]) -> None:
    """Write an order as a manifest without choices, so that it is read with the same checks."""
    traces = tuple(Trace(each, {"": TRACER}, block="any", reason=Code.NOT_BUILT().stored) for each in examples)
    order = Manifest(spec, (), (), 0.0, time.time(), traces=traces)
    with keeping(home, spec.name) as kept:
        write_atomically(kept.folder / _ORDER, order.as_json().encode())


def orders(home: Path) -> Iterator[Manifest]:
    for kept in folders(home):
        with suppress(OSError, EngineError):
            yield Manifest.parse((kept.folder / _ORDER).read_bytes())


def discard(home: Path, engine: str) -> None:
    shutil.rmtree(_folder_of(home, engine), ignore_errors=True)


def discard_old(home: Path) -> None:
    for kept in folders(home):
        with suppress(OSError):
            if kept.folder.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(kept.folder)


def _folder_of(home: Path, engine: str) -> Path:
    return home / "partial" / digest(engine)[:8]
