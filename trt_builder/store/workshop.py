"""The folder in which a build collects its files. Nothing in it counts until the store takes it in."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .manifest import StoredFile


class Workshop:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, data: bytes, suffix: str) -> StoredFile:
        file = StoredFile(hashlib.sha256(data).hexdigest(), len(data), suffix)
        write_atomically(self.folder / file.name, data)
        return file

    def read(self, file: StoredFile) -> bytes:
        return (self.folder / file.name).read_bytes()


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def open_workshop(parent: Path) -> Iterator[Workshop]:
    """A new workshop under `parent`. Those of processes that died are swept away first."""
    parent.mkdir(parents=True, exist_ok=True)
    for old in [path for path in parent.iterdir() if path.is_dir()]:
        with suppress(Timeout), _claim(old):
            pass
    folder = parent / uuid.uuid4().hex
    with _claim(folder):
        folder.mkdir()
        yield Workshop(folder)


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    claimed = FileLock(lock).acquire(timeout=0)
    try:
        with claimed:
            try:
                yield
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock.unlink()
