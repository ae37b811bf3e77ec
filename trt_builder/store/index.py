"""A summary of each engine, so that listing and choosing need not parse every manifest. It is only a cache."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from ..core.host import Architecture
from ..core.records import from_plain, stored_as, to_json
from ..core.sources import TRACER
from . import files
from .manifest import Manifest, Spec

INDEX = "index-4.cache"
"""Number it anew when `Summary`, `Spec` or what is damaged changes. Releases that share a store then keep one each."""

_STAND_IN = Architecture("", "", "", "", {})


@dataclass(frozen=True)
class Summary:
    """A manifest without its choices."""

    name: str
    spec: Spec
    error: float
    written: float
    speedup: float | None
    size: int
    plan_keys: str
    """Joined by spaces, which loads many times faster than a list."""
    has_graphs: bool
    stamp: files.Stamp
    """Of the manifest's file. The summary counts for as long as that is unchanged."""
    copy_bytes: int = stored_as("fp8_bytes")
    tracers: tuple[str, ...] = ()
    """Those that have made its traces."""

    @property
    def is_outdated(self) -> bool:
        return self.spec.traced and TRACER not in self.tracers

    @classmethod
    def of(cls, engine: Manifest, stamp: files.Stamp) -> "Summary":
        facts = engine.name, engine.spec, engine.error, engine.written, engine.speedup, engine.size
        keys = " ".join(plan.key for plan in engine.plans)
        tracers = tuple(sorted({trace.source.get("", "") for trace in engine.traces}))
        return cls(*facts, keys, bool(engine.graphs), stamp, engine.copy_bytes, tracers)


def read_index(home: Path) -> dict[str, Summary]:
    found = {}
    with suppress(ValueError, TypeError, KeyError):
        for plain, rows in json.loads(files.read_sealed(home / INDEX) or b"[]"):
            architecture = from_plain(Architecture, plain)
            for row in rows:
                row["spec"]["architecture"] = architecture
                found[row["name"]] = from_plain(Summary, row)
    return found


def write_index(home: Path, summaries: list[Summary]) -> None:
    """Write the index, with each architecture once. A store that cannot be written does without one."""
    groups: dict[tuple[str, str], tuple[Architecture, list[Summary]]] = {}
    for summary in summaries:
        architecture = summary.spec.architecture
        rows = groups.setdefault((architecture.id, architecture.label), (architecture, []))[1]
        rows.append(replace(summary, spec=replace(summary.spec, architecture=_STAND_IN)))
    partial = home / "index.partial"
    with suppress(OSError), FileLock(home / "locks" / "index.lock", timeout=0):
        try:
            if summaries:
                partial.write_bytes(files.sealed(to_json(list(groups.values())).encode()))
                files.move(partial, home / INDEX)
            else:
                files.delete(home / INDEX)
        finally:
            partial.unlink(missing_ok=True)
