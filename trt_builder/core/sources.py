"""Checksums of source files. What was traced or compiled is valid only for the code that made it."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from .records import digest

_LIBRARY = Path(__file__).parents[1]


@functools.cache
def checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def own_checksum(*patterns: str) -> str:
    """Return one checksum of this library's files that match the glob patterns."""
    return digest([checksum(file) for pattern in patterns for file in sorted(_LIBRARY.glob(pattern))])


TRACER = own_checksum("compiler/tracing/*.py", "compiler/passes/*.py", "compiler/partition.py", "graph/*.py")
"""Identifies the code that makes and reads traces. It is taken at import, since an update may change the files."""


def source_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the checksums of some of the host's modules, of PyTorch's release, and under "" of the tracer."""
    files = {name: file_of(name) for name in (*modules, "torch.version") if name}
    return {"": TRACER} | {name: checksum(file) if file else "" for name, file in files.items()}


def is_current(source: dict[str, str]) -> bool:
    return source == source_of(source)


@functools.cache
def file_of(module: str) -> Path | None:
    """Find a module of a loaded package without importing it: the host need not load all that a build does."""
    package, *inside = module.split(".")
    paths = (Path(folder, *inside) for folder in getattr(sys.modules.get(package), "__path__", ()))
    return next(
        (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None
    )
