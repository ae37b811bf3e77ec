"""The host's queue of builds. Tuning has a queue of its own, because it waits for the host and a build must not."""

import functools
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from ..compiler.process.request import BUILD, TUNE, Request, is_tunable
from ..core.errors import BuildFailed, StoreUnwritable, UnsupportedModel, summary
from ..core.host import Host
from ..store import Manifest, Store
from ..store.manifest import UNSTEADY, Example, vram_cost
from . import demand
from .process import POLL_SECONDS, Cancelled, run_child
from .turns import Turns

QUEUED, RUNNING, DONE, FAILED, CANCELLED = "queued", "running", "done", "failed", "cancelled"

MAX_PENDING = 32
"""Of builds, and of tunings."""
MAX_ENDED = 100
MAX_EXAMPLES = 1024
"""In one build."""
SECONDS_BETWEEN_TUNINGS = 1800
"""Of an engine whose timings were not steady."""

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
        self.cancelled, self.starting = threading.Event(), threading.Lock()
        self.is_awaited = self.is_cleared = False
        self.is_urgent = False
        """The user would rather have the next image wait for this tuning."""
        self.turns = Turns()
        self._ended_at = math.inf

    @property
    def log(self) -> str:
        return "\n".join([*self._stages, self.error or "", self.output]).strip() or "It has not started."

    def update(self, state: str, stage: str = "", progress: float = 1.0) -> None:
        if stage != self.stage:
            log.debug("%s %s: %s", self.task, self.name, stage or state)
            self._stages.append(f"{time.strftime('%H:%M:%S')} {stage or state}")
        self.state, self.stage, self.progress = state, stage, progress
        if state not in (QUEUED, RUNNING):
            self._ended_at = min(self._ended_at, time.time())
            self.ended.set()

    def was_pending_at(self, moment: float) -> bool:
        """Tell whether the job was pending at a moment, or has been ordered since."""
        return self._ended_at >= moment

    def wait(self, poll: Callable[["Job"], None] = lambda job: None) -> Manifest:
        """Block until the engine is stored. Whatever `poll` or Ctrl-C raises cancels the job."""
        self.is_awaited = True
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
        """Cancel the job, and return once its process and its files are gone."""
        with self.starting:
            self.cancelled.set()
            if self.state == QUEUED:
                self.update(CANCELLED)
        self.ended.wait()

    @property
    def is_pending(self) -> bool:
        return self.state in (QUEUED, RUNNING) and not self.cancelled.is_set()

    @property
    def has_failed(self) -> bool:
        """Whether its failure stands. The user may have dismissed it."""
        return self.state == FAILED and not self.is_cleared

    @property
    def action(self) -> str:
        return f"{'Building' if self.task == BUILD else 'Tuning'} {self.name}"

    def __str__(self) -> str:
        action = self.action
        if self.state == DONE and self.engine:
            return readiness(self.engine)
        if self.state == FAILED:
            return f"{action} failed. {self.error}"
        if self.state == RUNNING:
            return f"{action}: {self.stage} ({self.progress:.0%})"
        return f"{action} {'was cancelled' if self.state == CANCELLED else 'is waiting for its turn'}."


def readiness(engine: Manifest) -> str:
    tuned = f" Tuned: its blocks are {engine.speedup:.2f}x as fast as PyTorch's." if engine.speedup else ""
    cost = vram_cost(engine)
    more = " ".join(filter(None, (cost.sentence if cost else None, fallback_of(engine))))
    return f"{engine.name} is ready. It covers {engine.spec.coverage}.{tuned} {more}".strip()


def fallback_of(engine: Manifest) -> str:
    return engine.fell_back and f"It runs on the 'torch' backend, because TensorRT failed: {engine.fell_back}"


class Jobs:
    def __init__(self) -> None:
        self.on_end: list[Callable[[Job], None]] = []
        self._lock = threading.RLock()
        self._jobs: dict[tuple[str, str, str], Job] = {}
        self._unsupported: dict[Hashable, str] = {}
        self._queues: dict[str, list[Job]] = {}
        self._ordered = threading.Condition(self._lock)
        self.tuning_is_held = False
        """Meanwhile, no tuning starts, and none times anything."""

    def build(self, request: Request, host: Host) -> Job:
        """Return the job that builds this engine. It has ended already if the store has the engine."""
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
                if not request.automatic:
                    self._resume_tuning(job.engine, request, host)
            else:
                if tuning := self._jobs.pop(_key(TUNE, request), None):
                    tuning.cancelled.set()
                self._enqueue(job)
            return job

    def tune(self, request: Request, host: Host) -> Job:
        """Order an engine's one try at tuning. With a full queue the job is cancelled, and may be ordered again."""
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

        if not (is_tunable(engine.spec) and needs_tuning(engine, request.conditions)):
            return None
        with self._lock:
            last = self._jobs.get(key := _key(TUNE, request))
            was_unsteady = last is not None and last.state == DONE and engine.tuner == UNSTEADY
            if last and was_unsteady and not last.was_pending_at(time.time() - SECONDS_BETWEEN_TUNINGS):
                del self._jobs[key]
            return self.tune(replace(request, again=False), host)

    def tune_now(self, request: Request, host: Host) -> Job:
        """Order an engine's tuning, whatever came of the last, and put it before the host's next image."""
        with self._lock:
            if (last := self._jobs.get(_key(TUNE, request))) and not last.is_pending:
                del self._jobs[_key(TUNE, request)]
            job = self.tune(replace(request, tune_again=True), host)
            job.is_urgent = True
            return job

    def retry(self, job: Job) -> Job:
        """Order anew what has failed or was cancelled. Any other job is returned as it is."""
        with self._lock:
            if job.state not in (FAILED, CANCELLED):
                return job
            if self._jobs.get(key := _key(job.task, job.request)) is job:
                del self._jobs[key]
            self._unsupported.pop(_model_of(job.request), None)
            if job.task == TUNE:
                return self.tune(job.request, job.host)
            return self.build(replace(job.request, automatic=not job.asked_for), job.host)

    def pause_for_tuning(self, settle: Callable[[], object], poll: Callable[[], None]) -> None:
        """Let a tuner that waits for the card have it, before an image. See `Turns.pause`."""
        tunings = [job for job in self.all() if job.task == TUNE and job.is_pending]
        for job in tunings:  # An urgent one may be queued behind the one that runs.
            job.turns.pause(settle, poll, until_done=any(each.is_urgent for each in tunings))

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def of(self, store: Store) -> list[Job]:
        return [job for job in self.all() if job.request.home == str(store.home)]

    def shown(self, store: Store) -> list[Job]:
        """Return the jobs that run, those that wait, and the latest that have ended and whose outcome still holds."""
        jobs = [job for job in self.of(store) if not job.is_cleared]
        # A build that has not succeeded needs no engine, and can still be tried again.
        ended = [
            job
            for job in reversed(jobs)
            if job.ended.is_set() and ((job.task == BUILD and job.state != DONE) or store.find_intact(job.name))
        ]
        return [*sorted((job for job in jobs if not job.ended.is_set()), key=lambda job: job.state != RUNNING), *ended]

    def clear(self, store: Store) -> None:
        """Hide the jobs that have ended. A build that has failed may then be ordered again."""
        for job in self.of(store):
            job.is_cleared = job.ended.is_set()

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
        """Return why no build for this model can succeed, at any size or prompt length, if one has shown that."""
        return self._unsupported.get(_model_of(request))

    def failure(self, request: Request) -> str | None:
        job = self._jobs.get(_key(BUILD, request))
        return str(job) if job and job.has_failed else None

    def _resume_tuning(self, engine: Manifest, request: Request, host: Host) -> None:
        if (tuning := self._jobs.get(_key(TUNE, request))) and tuning.ended.is_set():
            del self._jobs[_key(TUNE, request)]
        self.tune_if_needed(engine, replace(request, examples=()), host)

    def _is_full(self, task: str) -> bool:
        return sum(job.task == task and job.is_pending for job in self.all()) >= MAX_PENDING

    def _remember(self, job: Job) -> None:
        self._jobs.pop(_key(job.task, job.request), None)
        for key in [key for key, old in self._jobs.items() if old.state != RUNNING and not old.is_pending][:-MAX_ENDED]:
            del self._jobs[key]
        self._jobs[_key(job.task, job.request)] = job

    def _enqueue(self, job: Job) -> None:
        if job.task not in self._queues:
            self._queues[job.task] = []
            threading.Thread(target=self._serve, args=(job.task,), name=f"trt-builder-{job.task}", daemon=True).start()
        self._queues[job.task].append(job)
        self._ordered.notify_all()

    def _tuning_must_wait(self) -> bool:
        return self.tuning_is_held or any(job.task == BUILD and job.is_pending for job in self.all())

    def _next(self, task: str) -> Job:
        """Take the job that someone waits for, or else the one that can save the most time."""
        with self._ordered:
            waiting = self._queues[task]
            while not waiting or (task == TUNE and self._tuning_must_wait() and all(x.is_pending for x in waiting)):
                self._ordered.wait(POLL_SECONDS if waiting else None)
            waiting.remove(job := max(waiting, key=_priority))
            return job

    def _serve(self, task: str) -> None:
        while True:
            job = self._next(task)
            try:
                self._run(job)
                state = DONE
            except Cancelled:
                state = CANCELLED
            except Exception as error:
                state, job.error = FAILED, summary(error)
                if job.request.automatic and isinstance(error, UnsupportedModel):  # A real call has no wrong size.
                    self._unsupported[_model_of(job.request)] = job.error
            job.update(state)
            unheard = state == FAILED and not job.is_awaited  # Whoever waits for it gets the error, and tells of it.
            log.log(logging.ERROR if unheard else logging.INFO, "TRT Builder: %s", job)
            for listener in self.on_end:
                try:
                    listener(job)
                except Exception:
                    log.exception("TRT Builder could not tell of a job's end")

    def _run(self, job: Job) -> None:
        job.turns = Turns(job.host.busy, self._tuning_must_wait)
        with job.starting:
            if job.cancelled.is_set():
                raise Cancelled
            job.update(RUNNING, "starting", 0.0)
        log.info("TRT Builder: %s has started.", job.action)
        while job.takes_examples:
            request = job.request
            try:
                _run_child(job, request)
            except (BuildFailed, UnsupportedModel) as error:
                if job.task != BUILD or not request.may_fall_back or isinstance(error, StoreUnwritable):
                    raise
                _run_child(job, replace(request, fell_back=str(error)))
            with self._lock:
                job.takes_examples = job.request != request
        store = Store(Path(job.request.home))
        if job.task == BUILD and job.asked_for:  # A loader may have ordered it first, here or in another process.
            store.keep(job.name)
        job.engine = store.find(job.name)
        if job.engine is None:
            raise BuildFailed("The engine was deleted from the store meanwhile. Build it again.")
        if job.task == BUILD and is_tunable(job.request.spec):
            self.tune(replace(job.request, again=False, examples=()), job.host)


def _run_child(job: Job, request: Request) -> None:
    progress = functools.partial(job.update, RUNNING)
    run_child(job.task, request, progress, job.cancelled, job.turns, functools.partial(setattr, job, "output"))


def _priority(job: Job) -> tuple[bool, bool, bool, float]:
    """A cancelled job comes first, since it ends at once."""
    is_wanted = job.is_awaited or job.is_urgent
    return not job.is_pending, is_wanted, job.task == BUILD and job.asked_for, demand.seconds_for(job.request.spec)


def _with_examples(request: Request, more: Sequence[Example]) -> Request:
    return replace(request, examples=tuple(dict.fromkeys([*request.examples, *more]))[:MAX_EXAMPLES])


def _model_of(request: Request) -> Hashable:
    """Return a request's model, with the ways in which its blocks are called, since one may be the cause."""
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
