"""Letting the tuner run when the benchmark wants it to. At other times it is held, so that it disturbs no figure."""

import time
from collections.abc import Callable
from pathlib import Path

from ..compiler.process.request import TUNE, WAITING_FOR_A_TURN
from ..core.overrides import replaced
from ..service.jobs import JOBS, QUEUED, Job
from ..service.listing import as_text, listing
from ..store import Store
from .meters import measuring, say


def _let_tuner_run(job: Job, until: Callable[[], bool]) -> None:
    with replaced(JOBS, tuning_is_held=False):
        while job.is_pending and not until():
            time.sleep(0.05)


def _next_tuning(engine: str | None = None) -> Job | None:
    """Start a tuning, of that engine or of any, and return it. It compiles, and then waits for its turn."""
    if not (pending := [job for job in JOBS.all() if job.task == TUNE and job.is_pending]):
        return None
    if engine and not (pending := [job for job in pending if job.name == engine]):
        return None
    _let_tuner_run(pending[0], until=lambda: any(job.state != QUEUED for job in pending))
    return max(pending, key=lambda job: job.state != QUEUED)


def start_tuning(engine: str) -> None:
    _next_tuning(engine)


def tune(engine: str | None = None) -> None:
    """Wait for the tuning of an engine, or for all that are ordered."""
    while job := _next_tuning(engine):
        while job.is_pending and job.stage != WAITING_FOR_A_TURN:
            time.sleep(0.05)
        with measuring(f"the tactics of {job.name}"):
            _let_tuner_run(job, until=lambda: False)
        found, name = listing(Store(Path(job.request.home))), job.wait().name
        found["engines"] = [row for row in found["engines"] if row["name"] == name]
        # The store goes with the run, so this is all that is left to explain a slow engine.
        say(f"tuned. {as_text(found, with_choices=True)}")


def finish_engines(store: Store, tuned: bool) -> None:
    """Wait for the builds that are ordered, and for their tunings if those are wanted."""
    for job in JOBS.pending(store):
        job.wait()
    tune() if tuned else JOBS.cancel_all(store)
