"""What Inductor and Triton cache for an engine lies in the store, counts for its size, and goes with it."""

import functools
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ..core.overrides import with_entries
from ..core.records import digest

MAX_BYTES = 500 * 10**6
"""For one engine. Beyond it the cache is emptied, and then fills again with what is in use."""


def folder_of(home: Path, engine: str) -> Path:
    """Return an engine's folder. Its name is short, since the compilers' own paths come near Windows' limit."""
    return home / "caches" / digest(engine)[:8]


def caching_in(folder: Path, device: object) -> AbstractContextManager[Any]:
    """Have both compilers use an engine's folder, or a copy of it if the store cannot be written.

    They keep their own on the CPU, where Inductor puts the folder's name into a C++ compiler's command without quotes.
    """
    if str(device) == "cpu":
        return nullcontext()
    if not os.access(next(filter(Path.exists, (folder, *folder.parents))), os.W_OK):
        folder = Path(_copy_of(folder).name)
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    # Triton would also keep five stages of each kernel's source, which nothing reads.
    return with_entries(os.environ, folders | {"TRITON_STORE_BINARY_ONLY": "1"})


@functools.cache
def _copy_of(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    """Return a copy that can be written, and that goes with this process."""
    copy = tempfile.TemporaryDirectory(prefix="trt-builder-", ignore_cleanup_errors=True)
    with suppress(OSError):  # What is missing is compiled again. `copytree` would keep the folders read-only.
        for path in filter(Path.is_file, folder.rglob("*")):
            (target := Path(copy.name, path.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    return copy


def bounded_size(folder: Path) -> int:
    """Return a cache's size in bytes, after emptying one that has outgrown the bound."""
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another process may be renaming it.
            size += path.stat().st_size * path.is_file()
    if size > MAX_BYTES:
        shutil.rmtree(folder, ignore_errors=True)
    return size * (size <= MAX_BYTES)


def unused(home: Path, engines: Iterable[str]) -> set[Path]:
    return set(home.glob(f"caches/{'[0-9a-f]' * 8}")) - {folder_of(home, name) for name in engines}
