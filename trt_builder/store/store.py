"""Changing the folder of engines, one process at a time. A manifest is written last and removed first."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from ..core.errors import DamagedManifest, EngineError, NoEngineFits, StoreUnwritable
from ..core.paths import as_typed
from ..core.records import to_json
from . import automatic, compile_caches, files, partial
from .catalog import MANIFEST, SPEC, Catalog
from .manifest import Example, Manifest, PlanRecord, Spec
from .staging import StagingDir, open_staging, staging_dirs, sweep

LOCK_SECONDS = 120
_ORDER_SECONDS = 2
"""The longest that an image waits to agree with other workers on its engine."""
_UNFINISHED = "unfinished"
"""A file that is there while the store changes. If it stays, some plans may belong to no engine."""


class Store(Catalog):
    @classmethod
    def default(cls, host_folder: Path | None = None) -> "Store":
        """Return `TRT_BUILDER_HOME`, else the host's folder, else the user's data folder."""
        named = os.environ.get("TRT_BUILDER_HOME", "")
        chosen = as_typed(named) if named.strip(' "') else host_folder
        return cls(Path(chosen or platformdirs.user_data_dir("trt-builder", appauthor=False)))

    def lock(self, name: str) -> FileLock:
        (self.home / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.home / "locks" / f"{name}.lock")

    @contextmanager
    def staging(self) -> Iterator[StagingDir]:
        with ExitStack() as stack:
            with self._alone():
                self._tidy()
                staging = stack.enter_context(open_staging(self.home / "work"))
            yield staging

    def tidy(self) -> None:
        """Clear away what processes that died have left. A store that cannot be written stays as it is."""
        partial.discard_old(self.home)
        with suppress(OSError, EngineError):
            if (self.home / _UNFINISHED).exists() or any(self.home.glob("work/*")) or self._unused_caches():
                with self._alone():
                    self._tidy()

    def tidy_soon(self) -> None:
        """Tidy on a thread, since a host's start must not wait for a lock or a slow disk."""
        threading.Thread(target=self.tidy, name="trt-builder-tidy", daemon=True).start()

    def agree_on(self, wanted: Spec, examples: Sequence[Example]) -> tuple[Spec, Sequence[Example]]:
        """Return the engine to order for `wanted`, and its examples. The first worker to ask decides for all.

        An engine with examples takes any call. The first order's come first, so that its finished plans fit.
        """
        self.require_no_newer(wanted.name)
        with suppress(OSError), self.lock("orders").acquire(_ORDER_SECONDS):
            orders = [each for each in partial.orders(self.home) if each.spec.stands_for(wanted, bool(examples))]
            if stored := self.equivalent(wanted, bool(examples)):
                return stored, examples
            if orders:
                return orders[0].spec, [*(x.example for x in orders[0].traces if x.is_readable), *examples]
            partial.note_order(self.home, wanted, examples)
        return wanted, examples

    def lend_plan(self, key: str, borrower: StagingDir) -> PlanRecord | None:
        """Copy a plan from an engine or another build, which may go before the borrower is stored."""
        with self._alone():
            if record := self.intact_plan(key):
                with suppress(EngineError):
                    return borrower.take(record, self.read)
            for lender in [*staging_dirs(self.home / "work"), *partial.folders(self.home)]:
                if record := lender.offered(key):
                    with suppress(FileNotFoundError, EngineError):
                        return borrower.take(record, lender.read)
        return None

    def publish(
        self,
        manifest: Manifest,
        staging: StagingDir,
        is_automatic: bool = False,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Move an engine in from its staging folder. It appears whole, or replaces its older self, in one step.

        `is_wanted` is asked once no other process can change the store.
        """
        staged, target = staging.folder / manifest.name, self.home / "engines" / manifest.name
        staged.mkdir()
        files.write_durably(staged / MANIFEST, manifest.as_json().encode())
        files.write_durably(staged / SPEC, to_json(manifest.spec, indent=1).encode())
        graphs = list(staging.folder.glob("*.onnx"))
        for graph in graphs:
            files.write_atomically(graph, files.sealed(graph.read_bytes()))
        if is_automatic:
            (staged / automatic.MARK).touch()
        with self._changing():
            if not is_wanted():
                return
            for file in manifest.files:
                if not self._is_intact(file):
                    files.move(staging.folder / file.name, self.home / "plans" / file.name)
            for graph in graphs:
                files.move(graph, self.graph(graph.stem))
            if target.exists():
                for name in (SPEC, MANIFEST):
                    files.move(staged / name, target / name)
            else:
                files.move(staged, target)
            partial.discard(self.home, manifest.name)
            for name in automatic.surplus(self, manifest.name):
                self._delete(name)

    def replace_caches(self, name: str, caches: dict[str, bytes]) -> None:
        """Replace the caches of an engine's plans, by their keys. A store that cannot be written stays as it is."""
        with suppress(OSError, EngineError), self.staging() as staging:
            engine, new = self.open(name), {key: staging.add(cache, ".cache") for key, cache in caches.items()}
            choices = (
                replace(x, plan=replace(x.plan, cache=new[x.plan.key])) if x.plan and x.plan.key in new else x
                for x in engine.choices
            )
            self.publish(replace(engine, choices=tuple(choices)), staging, is_wanted=lambda: self.find(name) == engine)

    def keep(self, name: str) -> None:
        """Mark an engine as one that the user has asked for, so that it is never evicted."""
        with suppress(OSError, EngineError):
            if name in self.names() and automatic.mark_of(self, name).exists():
                with self._alone():
                    files.delete(automatic.mark_of(self, name))

    def remove(self, name: str) -> None:
        """Delete an engine, and the plans and graphs that no other engine uses."""
        if name not in self.names() or not (self.home / "engines" / name / MANIFEST).exists():
            raise NoEngineFits(f"There is no engine named {name!r} in {self.home}. Pick one from the list.")
        try:
            with self._changing():
                self._delete(name)
        except OSError as error:
            raise StoreUnwritable.because(self.home, error) from error

    @contextmanager
    def _alone(self) -> Iterator[None]:
        try:
            held = self.lock("store").acquire(LOCK_SECONDS)
        except Timeout as error:
            raise EngineError(f"Another process keeps {self.home} locked. Resume or end it, and try again.") from error
        with held:
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._alone():
            with suppress(OSError):  # Deleting has to work on a full disk.
                (self.home / _UNFINISHED).touch()
            try:
                yield
            finally:
                with suppress(OSError):  # The change stands, and the next one tries again.
                    self._drop_unused()

    def _delete(self, name: str) -> None:
        files.delete(self.home / "engines" / name / MANIFEST)
        shutil.rmtree(self.home / "engines" / name, ignore_errors=True)

    def _tidy(self) -> None:
        sweep(self.home / "work")
        if (self.home / _UNFINISHED).exists() or self._unused_caches():
            with suppress(OSError):
                self._drop_unused()

    def _unused_caches(self, building: Iterable[str] = ()) -> set[Path]:
        return compile_caches.unused(self.home, [*self.names(), *building])

    def _drop_unused(self) -> None:
        engines, errors = self._each(self._manifest)
        self.summaries()  # It brings the index up to date.
        for name in set(self.names()) - errors.keys() - {engine.name for engine in engines}:
            if self.spec_of(name):  # Its manifest went, and the process died before the rest did.
                self._delete(name)
        for lock in [*self.home.glob("locks/build-*.lock"), *self.home.glob("locks/tune-*.lock")]:
            if not (self.home / "engines" / lock.stem.partition("-")[2]).exists():
                with suppress(OSError):
                    FileLock(lock).acquire(timeout=0).lock.release()
                    lock.unlink()
        for cache in self._unused_caches(lock.stem.partition("-")[2] for lock in self.home.glob("locks/build-*.lock")):
            shutil.rmtree(cache, ignore_errors=True)
        # An engine of a newer format, or in a renamed folder, may still be used, and we cannot tell what it needs.
        if all(isinstance(error, DamagedManifest) for error in errors.values()):
            used = {file.name for engine in engines for file in engine.files}
            used |= {f"{graph}.onnx" for engine in engines for graph in engine.graphs}
            for path in [*self.home.glob("plans/*"), *self.home.glob("graphs/*")]:
                # Other packs keep their files in models/tensorrt too.
                if path.name not in used and re.fullmatch(r"[0-9a-f]{24,32}\.(plan|cache|onnx)", path.name):
                    files.delete(path)
        files.delete(self.home / _UNFINISHED)
