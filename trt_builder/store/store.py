"""The folder of engines. Plans and graphs are shared between engines; a manifest is written last and removed first."""

import hashlib
import os
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import platformdirs
from filelock import FileLock

from ..errors import EngineError, NoEngineFits
from ..records import to_json
from .manifest import Manifest, PlanRecord, StoredFile
from .workshop import Workshop, open_workshop

MANIFEST = "manifest.json"

# By store and engine, each manifest with the state of its file. Hosts make a `Store` wherever they need one.
_parsed: dict[Path, dict[str, tuple[tuple[int, ...], Manifest]]] = {}
# The state of each file when its checksum was last right. Loading a plan checks it in any case.
_intact: dict[tuple[Path, StoredFile], tuple[int, ...]] = {}


class Store:
    def __init__(self, home: Path) -> None:
        self.home = home.expanduser().absolute()
        self._parsed = _parsed.setdefault(self.home, {})

    @classmethod
    def default(cls, host_folder: Path | None = None) -> "Store":
        """`TRT_BUILDER_HOME`, else the host's folder, else the user's data folder."""
        chosen = os.environ.get("TRT_BUILDER_HOME") or host_folder
        return cls(Path(chosen or platformdirs.user_data_dir("trt-builder", appauthor=False)))

    def scan(self) -> tuple[list[Manifest], dict[str, str]]:
        """The engines that can be read, and what is wrong with each of the others."""
        engines, unreadable = [], {}
        for path in sorted((self.home / "engines").glob(f"*/{MANIFEST}")):
            try:
                engines.append(self._read_manifest(path))
            except FileNotFoundError:
                continue
            except (EngineError, OSError) as error:
                unreadable[path.parent.name] = str(error)
        return engines, unreadable

    def engines(self) -> list[Manifest]:
        return self.scan()[0]

    def find(self, name: str) -> Manifest | None:
        return next((engine for engine in self.engines() if engine.name == name), None)

    def find_intact(self, name: str) -> Manifest | None:
        """The engine of this name, unless one of its files is missing or changed."""
        engine = self.find(name)
        return engine if engine and all(map(self._is_intact, engine.files)) else None

    def intact_plan(self, key: str) -> PlanRecord | None:
        plans = (plan for engine in self.engines() for plan in engine.plans if plan.key == key)
        return next((plan for plan in plans if all(map(self._is_intact, plan.files))), None)

    def read(self, file: StoredFile) -> bytes:
        """The file's bytes, checked against the manifest: a plan is native code."""
        try:
            data = (self.home / "plans" / file.name).read_bytes()
        except OSError as error:
            raise EngineError(f"{file.name} cannot be read ({error.strerror}). Build the engine again.") from error
        if len(data) != file.size or hashlib.sha256(data).hexdigest() != file.sha256:
            raise EngineError(f"{file.name} is damaged: its checksum has changed. Build the engine again.")
        return data

    def graph(self, graph_id: str) -> Path:
        return self.home / "graphs" / f"{graph_id}.onnx"

    def workshop(self) -> AbstractContextManager[Workshop]:
        return open_workshop(self.home / "work")

    def lock(self, name: str) -> FileLock:
        (self.home / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.home / "locks" / f"{name}.lock")

    def publish(self, manifest: Manifest, workshop: Workshop) -> None:
        """Move an engine in from its workshop. It appears whole, or replaces its older self, in one step."""
        staged = workshop.folder / manifest.name
        staged.mkdir()
        (staged / MANIFEST).write_text(to_json(manifest, indent=1), encoding="utf-8")
        target = self.home / "engines" / manifest.name
        with self.lock("store"):
            try:
                for file in manifest.files:
                    if not self._is_intact(file):
                        _move(workshop.folder / file.name, self.home / "plans" / file.name)
                for graph in workshop.folder.glob("*.onnx"):
                    _move(graph, self.graph(graph.stem))
                if target.exists():
                    _move(staged / MANIFEST, target / MANIFEST)
                else:
                    _move(staged, target)
            finally:
                self._drop_unused()

    def remove(self, name: str) -> None:
        """Delete an engine, and the plans and graphs that no other engine uses."""
        engines, unreadable = self.scan()
        if name not in [engine.name for engine in engines] + list(unreadable):
            raise NoEngineFits(f"There is no engine named {name!r} in {self.home}. See `trt-builder list`.")
        with self.lock("store"):
            (self.home / "engines" / name / MANIFEST).unlink()
            shutil.rmtree(self.home / "engines" / name)
            self._drop_unused()

    def _drop_unused(self) -> None:
        engines, unreadable = self.scan()
        if unreadable:  # There is no telling which files they need.
            return
        used = {file.name for engine in engines for file in engine.files}
        used |= {f"{graph}.onnx" for engine in engines for graph in engine.graphs}
        for path in [*self.home.glob("plans/*"), *self.home.glob("graphs/*")]:
            # Other packs keep their files in models/tensorrt too.
            if path.name not in used and path.suffix in (".plan", ".cache", ".onnx") and _is_hex(path.stem):
                path.unlink(missing_ok=True)

    def _is_intact(self, file: StoredFile) -> bool:
        path = self.home / "plans" / file.name
        try:
            if _intact.get((path, file)) != (stamp := _stamp(path)):
                self.read(file)
                _intact[path, file] = stamp
        except (EngineError, OSError):
            return False
        return True

    def _read_manifest(self, path: Path) -> Manifest:
        stamp, name = _stamp(path), path.parent.name
        if name not in self._parsed or self._parsed[name][0] != stamp:
            manifest = Manifest.parse(path.read_bytes())
            if manifest.name != name:
                raise EngineError(f"Its folder was renamed or its manifest edited. Name the folder {manifest.name}.")
            self._parsed[name] = stamp, manifest
        return self._parsed[name][1]


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size, status.st_ino


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    os.replace(source, target)


def _is_hex(text: str) -> bool:
    return len(text) >= 24 and set(text) <= set("0123456789abcdef")
