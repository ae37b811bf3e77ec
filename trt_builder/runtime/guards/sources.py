"""Checksums of the host's code that a trace has run. A host that is updated may compute something else."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from ...store.manifest import TRACER


def source_of(modules: Iterable[str]) -> dict[str, str]:
    return TRACER | {name: _checksum_of(name) for name in modules if name}


def is_current(source: dict[str, str]) -> bool:
    return source == source_of(source)


@functools.cache
def checksum(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _checksum_of(module: str) -> str:
    """Find the file without an import: the host need not have loaded all that the build process has."""
    package, *inside = module.split(".")
    paths = (Path(folder, *inside) for folder in getattr(sys.modules.get(package), "__path__", ()))
    files = (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")))
    return next((checksum(str(file)) for file in files if file.is_file()), "")
