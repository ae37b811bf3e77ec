"""`trt-builder verify`: what is wrong with each engine. It reads every byte, and deserialises nothing."""

from typing import TYPE_CHECKING, Any

from .. import backends
from ..core.errors import EngineError
from ..store import Manifest, Store
from ..store.manifest import NEEDS_REBUILD, StoredFile

if TYPE_CHECKING:
    import torch


def verify(store: Store, device: "torch.device") -> dict[str, Any]:
    store.require_readable()
    engines, unreadable = store.scan()
    files = {file: _damage(store, file) for file in {file for engine in engines for file in engine.files}}
    graphs = {name for engine in engines for name in engine.graphs}
    bad_graphs = {name for name in graphs if store.graph(name).exists() and store.read_graph(name) is None}

    def problems_of(engine: Manifest) -> list[str]:
        found = [backends.mismatch(engine.spec, device), *sorted(filter(None, map(files.get, engine.files)))]
        found += [f"{name}.onnx, which later builds reuse, is damaged." for name in engine.graphs if name in bad_graphs]
        return list(filter(None, [*found, NEEDS_REBUILD * engine.is_outdated]))

    problems = {engine.name: problems_of(engine) for engine in engines}
    problems |= {name: [problem] for name, problem in unreadable.items()}
    rows = [{"name": name, "ok": not each, "problems": each} for name, each in sorted(problems.items())]
    return {"store": str(store.home), "ok": not any(problems.values()), "engines": rows}


def as_text(found: dict[str, Any]) -> str:
    lines = [f"Store: {found['store']}"]
    for row in found["engines"]:
        lines += [f"{'ok' if row['ok'] else 'FAILED':<7}{row['name']}", *(f"       {text}" for text in row["problems"])]
    if not found["ok"]:
        lines.append("`trt-builder rebuild ENGINE` builds one anew for this machine, and `remove ENGINE` deletes it.")
    return "\n".join(lines if found["engines"] else [*lines, "No engines."])


def _damage(store: Store, file: StoredFile) -> str | None:
    try:
        store.read(file)
    except EngineError as error:
        return str(error)
    return None
