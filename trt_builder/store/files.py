"""File operations that survive a crash, and another program that has the file open on Windows."""

import hashlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Stamp = tuple[int, ...]

# Windows refuses to replace or delete a file while another worker, or a virus scanner, reads it.
PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()
# To protobuf this starts a model's doc_string of 64 bytes, so a sealed graph is still ONNX.
_SEAL = b"\x32\x40"


def with_retries(action: Callable[[], T]) -> T:
    for pause in PAUSES:
        try:
            return action()
        except PermissionError:
            time.sleep(pause)
    return action()


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    with_retries(lambda: os.replace(source, target))


def delete(path: Path) -> None:
    with_retries(lambda: path.unlink(missing_ok=True))


@contextmanager
def replacing(path: Path, name: str = "") -> Iterator[Path]:
    """Return a file to write, which takes the place of `path` in one step if nothing is raised."""
    partial = path.with_name(name or f"{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with_retries(lambda: os.replace(partial, path))
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def stamp(path: Path | str) -> Stamp:
    """Return what changes when a file is written or replaced."""
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size, status.st_ino


def sealed(data: bytes) -> bytes:
    """Return data with its own checksum at the end, for files that no manifest has one for."""
    return data + _SEAL + hashlib.sha256(data).hexdigest().encode()


def read_sealed(path: Path, accept_unsealed: Callable[[bytes], bool] = lambda data: False) -> bytes | None:
    """Return a sealed file's data, or None if the file is missing or changed."""
    try:
        whole = path.read_bytes()
    except OSError:
        return None
    data = whole[: -len(sealed(b""))]
    if not whole.startswith(_SEAL, len(data)):
        return whole if accept_unsealed(whole) else None
    return data if sealed(data) == whole else None
