"""The folder in which a build collects its files. Nothing in it counts until the store takes it in."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.errors import EngineError
from ..core.records import from_plain, to_json
from .files import with_retries, write_atomically
from .manifest import PlanRecord, StoredFile


class StagingDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, data: bytes, suffix: str) -> StoredFile:
        file = StoredFile(hashlib.sha256(data).hexdigest(), len(data), suffix)
        write_atomically(self.folder / file.name, data)
        return file

    def read(self, file: StoredFile) -> bytes:
        return with_retries((self.folder / file.name).read_bytes)

    def take(self, record: PlanRecord, read: Callable[[StoredFile], bytes]) -> PlanRecord:
        if [self.add(read(file), file.suffix) for file in record.files] != record.files:
            raise EngineError("A plan has changed since it was built.")
        return record

    def offer(self, record: PlanRecord) -> None:
        """Let other builds find a plan that is not yet in the store."""
        write_atomically(self.folder / f"{record.key}.offer", to_json(record).encode())

    def offered(self, key: str) -> PlanRecord | None:
        with suppress(OSError, ValueError, TypeError):
            return from_plain(PlanRecord, json.loads((self.folder / f"{key}.offer").read_bytes()))
        return None


def staging_dirs(parent: Path) -> list[StagingDir]:
    """Return the staging folders, live or abandoned. Anything with another sort of name is the user's."""
    names = {path.name.removesuffix(".lock") for path in parent.glob("*")}
    return [StagingDir(parent / name) for name in sorted(names) if re.fullmatch("[0-9a-f]{32}", name)]


def sweep(parent: Path) -> None:
    """Remove the staging folders of processes that died. Nobody may be opening one meanwhile."""
    for staging in staging_dirs(parent):
        with suppress(Timeout, PermissionError), _claim(staging.folder):
            pass


@contextmanager
def open_staging(parent: Path) -> Iterator[StagingDir]:
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / uuid.uuid4().hex
    with _claim(folder):
        folder.mkdir()
        yield StagingDir(folder)


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    claimed = FileLock(lock).acquire(timeout=0)
    try:
        with claimed:
            try:
                yield
            finally:
                with suppress(OSError):
                    with_retries(lambda: shutil.rmtree(folder))
    finally:
        with suppress(OSError):
            lock.unlink()
