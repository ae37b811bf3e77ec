"""A trace holds for the code that it was made from. A host that is updated may compute something else."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

_TRACER = {"": "2"}
"""Raise this when the same code would be traced differently."""


def source_of(modules: Iterable[str]) -> dict[str, str]:
    return _TRACER | {name: _checksum_of(name) for name in modules if name}


def is_current(source: dict[str, str]) -> bool:
    return source == source_of(source)


@functools.cache
def checksum(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _checksum_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return checksum(file) if file else ""
