"""The host's queue of builds. Tuning has a queue of its own, because it waits for the host and a build must not."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from ..compiler.request import BUILD, TUNE, Request, is_tunable
from ..core.errors import BuildFailed, UnsupportedModel, summary
from ..core.host import Host
from ..store import Manifest, Store
from ..store.manifest import Example, vram_cost
from .process import POLL_SECONDS, Cancelled, Idleness, run_child

QUEUED, RUNNING, DONE, FAILED, CANCELLED = "queued", "running", "done", "failed", "cancelled"

MAX_PENDING = 32
"""Of builds, and of tunings."""
MAX_ENDED = 100
MAX_EXAMPLES = 256
"""In one build."""

log = logging.getLogger(__name__)


class Job:
    def __init__(self, task: str, request: Request, host: Host) -> None:
        self.task, self.request, self.host = task, request, host
        self.id, self.name = uuid.uuid4().hex, request.spec.name
        self._stages: list[str] = []
        self.output = ""
        """The end of what the build process has written."""
        self.state, self.stage, self.progress = QUEUED, "", 0.0
        self.error: str | None = None
        self.asked_for = not request.automatic
        self.takes_examples = True
        """Until its last process has ended."""
        self.engine: Manifest | None = None
        self.ended = threading.Event()
        self.cancelled = threading.Event()
        self.listeners: dict[object, Callable[[Job], None]] = {}

    @property
    def log(self) -> str:
        return "\n".join([*self._stages, self.error or "", self.output]).strip() or "It has not started."

    def listen(self, key: object, listener: Callable[["Job"], None]) -> None:
        """Call `listener` now, and from the job's thread at each change. It replaces any of the same key."""
        self.listeners[key] = listener
        listener(self)

    def update(self, state: str, stage: str = "", progress: float = 1.0) -> None:
        if stage != self.stage:
            log.debug("%s %s: %s", self.task, self.name, stage or state)
            self._stages.append(f"{time.strftime('%H:%M:%S')} {stage or state}")
        self.state, self.stage, self.progress = state, stage, progress
        self.tell(list(self.listeners.values()))
        if state not in (QUEUED, RUNNING):
            self.ended.set()

    def tell(self, listeners: list[Callable[["Job"], None]]) -> None:
        for listener in listeners:
            try:
                listener(self)
            except Exception:
                log.exception("TRT Builder could not show a job's progress")

    def wait(self, poll: Callable[["Job"], None] = lambda job: None) -> Manifest:
        """Block until the engine is stored. Whatever `poll` or Ctrl-C raises cancels the job."""
        try:
            while not self.ended.wait(0.1):
                poll(self)
        except BaseException:
            self.cancel()
            raise
        if self.engine is None:
            raise BuildFailed(str(self))
        return self.engine

    def cancel(self) -> None:
        """Returns once the build process is gone and its files with it."""
        self.cancelled.set()
        if self.state == RUNNING:
            self.ended.wait()

    @property
    def is_pending(self) -> bool:
        return self.state in (QUEUED, RUNNING) and not self.cancelled.is_set()

    def __str__(self) -> str:
        action = f"{'Building' if self.task == BUILD else 'Tuning'} {self.name}"
        if self.state == DONE and self.engine:
            speedup = self.engine.speedup
            tuned = f" Tuned: its blocks are {speedup:.2f}x as fast as PyTorch's." if speedup else ""
            return (
                f"{self.name} is ready. It covers {self.request.spec.coverage}.{tuned} {vram_cost(self.engine)}".strip()
            )
        if self.state == FAILED:
            return f"{action} failed. {self.error}"
        if self.state == RUNNING:
            return f"{action}: {self.stage} ({self.progress:.0%})"
        return f"{action} is {self.state}."


class Jobs:
    def __init__(self) -> None:
        self.failures = 0
        """How many builds have ended without an engine."""
        self.on_end: list[Callable[[Job], None]] = []
        self._lock = threading.RLock()
        self._jobs: dict[tuple[str, str, str], Job] = {}
        self._unsupported: dict[Hashable, str] = {}
        self._queues: dict[str, queue.SimpleQueue[Job]] = {}

    def build(self, request: Request, host: Host) -> Job:
        """The job that builds this engine. It has ended already if the store has the engine."""
        with self._lock:
            job = self._jobs.get(_key(BUILD, request))
            store = Store(Path(request.home))
            if not request.automatic:
                store.keep(request.spec.name)
            tried = job.request.examples if job and job.state != CANCELLED and job.name in store.names() else ()
            if job and job.is_pending and (job.takes_examples or not request.examples):
                job.asked_for |= not request.automatic
                job.request = _with_examples(job.request, request.examples)
                return job
            known = not request.again and set(request.examples) <= set(tried)
            job = Job(BUILD, _with_examples(request, tried if known else ()), host)
            job.engine = store.find_intact(job.name) if known else None
            job.engine = None if job.engine and job.engine.is_outdated else job.engine
            if not job.engine and not request.again:
                store.require_no_newer(job.name)
            if not job.engine and self._is_full(BUILD):
                raise BuildFailed(f"{MAX_PENDING} builds are waiting already. Let some end, or cancel them.")
            self._remember(job)
            if job.engine:
                job.update(DONE)
            else:
                if tuning := self._jobs.pop(_key(TUNE, request), None):
                    tuning.cancelled.set()
                self._enqueue(job)
            return job

    def tune(self, request: Request, host: Host) -> Job:
        """Each engine gets one try. With a full queue the job is cancelled, and a later call may ask again."""
        with self._lock:
            job = self._jobs.get(_key(TUNE, request))
            if job is None:
                job = Job(TUNE, request, host)
                if self._is_full(TUNE):
                    job.update(CANCELLED)
                else:
                    self._remember(job)
                    self._enqueue(job)
            return job

    def tune_if_needed(self, engine: Manifest, request: Request, host: Host) -> Job | None:
        from ..runtime.engine import needs_tuning

        return (
            self.tune(replace(request, again=False), host) if is_tunable(engine.spec) and needs_tuning(engine) else None
        )

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def of(self, store: Store) -> list[Job]:
        return [job for job in self.all() if job.request.home == str(store.home)]

    def pending(self, store: Store) -> list[Job]:
        return [job for job in self.of(store) if job.task == BUILD and job.is_pending]

    def cancel(self, store: Store, engine: str) -> None:
        """End the building or the tuning of one engine."""
        for job in self.of(store):
            if job.name == engine:
                job.cancel()

    def cancel_all(self, store: Store) -> None:
        jobs = self.of(store)
        for job in jobs:  # Else the next would start as each one ends.
            job.cancelled.set()
        for job in jobs:
            job.cancel()

    def wait_for_tuning(self, store: Store) -> None:
        for job in self.of(store):
            if job.task == TUNE and job.is_pending:
                job.wait()

    def unsupported(self, request: Request) -> str | None:
        """Why no build for this model can succeed, at any size or prompt length, if one has shown that."""
        return self._unsupported.get(_model_of(request))

    def failure(self, request: Request) -> str | None:
        job = self._jobs.get(_key(BUILD, request))
        return str(job) if job and job.state == FAILED else None

    def _is_full(self, task: str) -> bool:
        return sum(job.task == task and job.is_pending for job in self.all()) >= MAX_PENDING

    def _remember(self, job: Job) -> None:
        self._jobs.pop(_key(job.task, job.request), None)
        for key in [key for key, old in self._jobs.items() if old.state != RUNNING and not old.is_pending][:-MAX_ENDED]:
            del self._jobs[key]
        self._jobs[_key(job.task, job.request)] = job

    def _enqueue(self, job: Job) -> None:
        if job.task not in self._queues:
            jobs = self._queues[job.task] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(jobs,), name=f"trt-builder-{job.task}", daemon=True).start()
        self._queues[job.task].put(job)

    def _serve(self, jobs: "queue.SimpleQueue[Job]") -> None:
        while True:
            job = jobs.get()
            try:
                self._run(job)
                state = DONE
            except Cancelled:
                state = CANCELLED
            except Exception as error:
                state, job.error = FAILED, summary(error)
                if job.request.automatic and isinstance(error, UnsupportedModel):  # A real call has no wrong size.
                    self._unsupported[_model_of(job.request)] = job.error
            self.failures += job.task == BUILD and state != DONE
            job.update(state)
            log.log(logging.ERROR if state == FAILED else logging.INFO, "TRT Builder: %s", job)
            job.tell(self.on_end)

    def _run(self, job: Job) -> None:
        def busy() -> bool:
            return job.host.busy() or any(other.task == BUILD and other.is_pending for other in self.all())

        idleness = Idleness(busy)
        # The process holds VRAM, so it does not even start while it could only wait.
        while job.task == TUNE and not idleness.poll() and not job.cancelled.is_set():
            time.sleep(POLL_SECONDS)
        if job.cancelled.is_set():
            raise Cancelled
        job.update(RUNNING, "starting", 0.0)
        while job.takes_examples:
            request = job.request
            run_child(
                job.task,
                request,
                lambda stage, done: job.update(RUNNING, stage, done),
                job.cancelled,
                idleness,
                lambda text: setattr(job, "output", text),
            )
            with self._lock:
                job.takes_examples = job.request != request
        store = Store(Path(job.request.home))
        if job.task == BUILD and job.asked_for:  # A loader may have ordered it first, here or in another process.
            store.keep(job.name)
        job.engine = store.find(job.name)
        if job.engine is None:
            raise BuildFailed("The engine was deleted from the store meanwhile. Build it again.")
        if job.task == BUILD and is_tunable(job.request.spec):
            self.tune(replace(job.request, again=False, examples=()), job.host).listeners.update(job.listeners)


def _with_examples(request: Request, more: Sequence[Example]) -> Request:
    return replace(request, examples=tuple(dict.fromkeys([*request.examples, *more]))[:MAX_EXAMPLES])


def _model_of(request: Request) -> Hashable:
    """With the ways in which its blocks are called, since one of those may be the cause."""
    spec = request.spec
    return (
        request.home,
        spec.architecture.id,
        spec.environment,
        spec.precision,
        frozenset(x.form for x in request.examples),
    )


def _key(task: str, request: Request) -> tuple[str, str, str]:
    return task, request.home, request.spec.name


JOBS = Jobs()
