"""Reading the folder of engines. It takes no lock, and works on a store that cannot be written."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..core.errors import EngineError, NewerFormat
from ..core.records import from_plain
from . import files, partial
from .index import Summary, read_index, write_index
from .manifest import Manifest, PlanRecord, Spec, StoredFile
from .validation import require_plain

MANIFEST, SPEC = "manifest.json", "spec.json"

T = TypeVar("T")


@dataclass
class _Memory:
    """What this process knows of one store. Hosts make a `Store` wherever they need one."""

    manifests: dict[str, tuple[files.Stamp, Manifest]] = field(default_factory=dict)
    summaries: dict[str, Summary] = field(default_factory=dict)
    intact: dict[StoredFile, files.Stamp] = field(default_factory=dict)
    """The state of each file when its checksum was last right. Loading a plan checks it in any case."""


_memories: dict[Path, _Memory] = {}


def forget() -> None:
    """Forget all stores, so that a new `Store` knows as little as in a new process."""
    _memories.clear()


class Catalog:
    def __init__(self, home: Path) -> None:
        self.home = Path(os.path.expanduser(home)).absolute()
        self._memory = _memories.setdefault(self.home, _Memory())

    def names(self) -> list[str]:
        """Return the names of the folders under engines/. A name from outside counts only if it is one of these."""
        try:
            return sorted(os.listdir(self.home / "engines"))
        except OSError:
            return []

    def require_readable(self, may_be_absent: bool = False) -> None:
        """Raise if the store cannot be read. Else it would pass for one without engines."""
        remedy = "Name the store's folder with --store: ComfyUI's is models/tensorrt."
        try:
            if "engines" in os.listdir(self.home):
                os.listdir(self.home / "engines")
        except FileNotFoundError as error:
            if not may_be_absent:
                raise EngineError(f"There is no store at {self.home}. {remedy}") from error
        except OSError as error:
            raise EngineError(f"The store at {self.home} cannot be read ({error.strerror}). {remedy}") from error

    def scan(self) -> tuple[list[Manifest], dict[str, str]]:
        """Return the engines that can be read, and what is wrong with each of the others."""
        engines, errors = self._each(self._manifest)
        return engines, {name: str(error) for name, error in errors.items()}

    def summaries(self) -> tuple[list[Summary], dict[str, str]]:
        """Do as `scan` does, but parse only the manifests that have changed."""
        before = self._memory.summaries or read_index(self.home)
        indexed = before if not self._memory.summaries else None
        folder = os.path.join(self.home, "engines")

        def summary(name: str) -> Summary:
            nonlocal indexed
            stamp = files.stamp(os.path.join(folder, name, MANIFEST))
            if name in before and before[name].stamp == stamp:
                return before[name]
            indexed = read_index(self.home) if indexed is None else indexed  # Another process may have seen it.
            if name in indexed and indexed[name].stamp == stamp:
                return indexed[name]
            return Summary.of(self._manifest(name), stamp)

        found, errors = self._each(summary)
        now = self._memory.summaries = {each.name: each for each in found}
        if now != (before if indexed is None else indexed):
            write_index(self.home, found)
        return found, {name: str(error) for name, error in errors.items()}

    def engines(self) -> list[Manifest]:
        return self.scan()[0]

    def open(self, name: str) -> Manifest:
        if name not in self.names():
            raise EngineError("There is no such engine.")
        try:
            return self._manifest(name)
        except OSError as error:
            raise EngineError(f"Its manifest cannot be read ({error.strerror}). Build the engine again.") from error

    def find(self, name: str) -> Manifest | None:
        with suppress(EngineError):
            return self.open(name)
        return None

    def require_intact(self, engine: Manifest) -> None:
        for file in engine.files:
            if not self._is_intact(file):
                self.read(file)

    def find_intact(self, name: str) -> Manifest | None:
        """Return the engine of this name, unless one of its files is missing or changed."""
        engine = self.find(name)
        return engine if engine and all(map(self._is_intact, engine.files)) else None

    def equivalent(self, wanted: Spec, any_call: bool = False) -> Spec | None:
        """Return the spec of an intact engine that stands for the wanted one, best that very one."""
        specs = (x.spec for x in self.summaries()[0] if x.spec.architecture.id == wanted.architecture.id)
        alike = sorted((x for x in specs if x.stands_for(wanted, any_call)), key=lambda x: x.name != wanted.name)
        return next((spec for spec in alike if self.find_intact(spec.name)), None)

    def require_no_newer(self, name: str) -> None:
        """Raise if a later release has stored an engine of this name. That is replaced only on request."""
        try:
            self.open(name)
        except NewerFormat as error:
            raise NewerFormat(f"{name} is in the store already. {error} Or rebuild it.") from error
        except EngineError:
            return

    def spec_of(self, name: str) -> Spec | None:
        """Return what was asked of an engine, even if its manifest cannot be read."""
        if engine := self.find(name):
            return engine.spec
        if name in self.names():
            with suppress(OSError, ValueError, TypeError, RecursionError):
                spec = from_plain(Spec, json.loads((self.home / "engines" / name / SPEC).read_bytes()))
                require_plain([spec.architecture.config, json.loads(spec.call.extras or "{}")])
                return spec if spec.name == name else None
        return None

    def intact_plan(self, key: str) -> PlanRecord | None:
        engines = (self.find(each.name) for each in self.summaries()[0] if key in each.plan_keys)
        plans = (plan for engine in engines if engine for plan in engine.plans if plan.key == key)
        return next((plan for plan in plans if all(map(self._is_intact, plan.files))), None)

    def read(self, file: StoredFile) -> bytes:
        """Return the file's bytes, checked against the manifest: a plan is native code."""
        try:
            data = files.with_retries((self.home / "plans" / file.name).read_bytes)
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        else:
            if len(data) == file.size and hashlib.sha256(data).hexdigest() == file.sha256:
                return data
            sizes = f"it has {len(data):,} bytes of {file.size:,}"
            fault = f"is damaged: {'its checksum has changed' if len(data) == file.size else sizes}"
        self._memory.intact.pop(file, None)
        raise EngineError(f"{file.name} {fault}. Build the engine again.")

    def graph(self, graph_id: str) -> Path:
        return self.home / "graphs" / f"{graph_id}.onnx"

    def read_graph(self, graph_id: str) -> bytes | None:
        """Return a graph, or None if it is missing or damaged, and so has to be exported again."""
        paths = self.graph(graph_id), *(kept.folder / f"{graph_id}.onnx" for kept in partial.folders(self.home))
        return next(filter(None, (files.read_sealed(path, _is_onnx) for path in paths)), None)

    def _each(self, read: Callable[[str], T]) -> tuple[list[T], dict[str, Exception]]:
        found: list[T] = []
        errors: dict[str, Exception] = {}
        for name in self.names():
            try:
                found.append(read(name))
            except (FileNotFoundError, NotADirectoryError):
                self._memory.manifests.pop(name, None)
            except (EngineError, OSError) as error:
                errors[name] = error
        return found, errors

    def _is_intact(self, file: StoredFile) -> bool:
        try:
            if self._memory.intact.get(file) != (stamp := files.stamp(self.home / "plans" / file.name)):
                self.read(file)
                self._memory.intact[file] = stamp
        except (EngineError, OSError):
            return False
        return True

    def _manifest(self, name: str) -> Manifest:
        path = self.home / "engines" / name / MANIFEST
        stamp, known = files.stamp(path), self._memory.manifests.get(name)
        if known and known[0] == stamp:
            return known[1]
        manifest = Manifest.parse(files.with_retries(path.read_bytes))
        if manifest.name != name:
            raise EngineError(f"Its folder was renamed or its manifest edited. Name the folder {manifest.name}.")
        self._memory.manifests[name] = stamp, manifest
        return manifest


def _is_onnx(data: bytes) -> bool:
    """Tell whether data is a valid ONNX graph. Format 1 allows graphs without a checksum."""
    try:
        import onnx

        onnx.checker.check_model(data)
    except Exception:  # In WebUI, even the import fails.
        return False
    return True
