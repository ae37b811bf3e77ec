"""What the page's buttons do, and what it shows. All text is escaped here, and nothing here needs Gradio."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ..core.errors import NoEngineFits, summary
from ..core.host import Host
from ..core.profiles import Profile
from ..core.sizes import parse_span
from ..service.jobs import FAILED, JOBS, RUNNING, Job
from ..service.listing import problem_of
from ..service.orders import Target, rebuild, tune_now
from ..store import Store, Summary

DECLINED = "/"
"""In place of an engine's name, when the user has answered no."""
_ENDED_SHOWN = 3
_CANCELLED, _USABLE = "Cancelled. Nothing was left behind.", "usable"


def _reported(action: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(action)
    def run(*arguments: Any) -> str:
        try:
            return f"<p>{escape(action(*arguments))}</p>"
        except Exception as error:  # Gradio would show a bare "Error".
            return f'<p class="trt-failed" role="alert">{escape(summary(error))}</p>'

    return run


@dataclass(frozen=True)
class Actions:
    store: Store
    device: Any
    target: Callable[[str], Target]
    """From what the user typed as the checkpoint, where the page asks for one."""
    state: Callable[[], str]
    host_name: str
    host: Callable[[], Host]
    _ordering: set[threading.Event] = field(default_factory=set)
    """For each order whose checkpoint is still being read, whether it has been cancelled."""

    @_reported
    def build(self, checkpoint: str, width: str, height: str, images: str, backend: str) -> str:
        spans = parse_span("The width", width), parse_span("The height", height), parse_span("The batch size", images)
        profile = Profile.of(*spans)
        self._ordering.add(cancelled := threading.Event())
        try:
            target = self.target(checkpoint)
            request = target.request(profile, backend)
            if not cancelled.is_set():
                job = JOBS.build(request, target.host)
                if cancelled.is_set():
                    job.cancel()
        finally:
            self._ordering.discard(cancelled)
        return _CANCELLED * cancelled.is_set()

    @_reported
    def cancel(self) -> str:
        ordering = list(self._ordering)
        for cancelled in ordering:
            cancelled.set()
        any_work = ordering or any(job.is_pending for job in JOBS.of(self.store))
        JOBS.cancel_all(self.store)
        return _CANCELLED if any_work else "There was nothing to cancel."

    def clear(self) -> str:
        JOBS.clear(self.store)
        return ""

    @_reported
    def delete(self, engine: str | None) -> str:
        if engine == DECLINED:
            return ""
        if not engine:
            raise NoEngineFits("Choose the engine to delete.")
        JOBS.cancel(self.store, engine)
        self.store.remove(engine)
        return f"Deleted {engine}."

    @_reported
    def rebuild(self, engine: str | None) -> str:
        return self._order(rebuild, engine, "rebuild")

    @_reported
    def tune(self, engine: str | None) -> str:
        return self._order(tune_now, engine, "tune")

    def _order(self, job: Callable[..., object], engine: str | None, verb: str) -> str:
        if not engine:
            raise NoEngineFits(f"Choose the engine to {verb}.")
        job(self.store, engine, self.host_name, self.host(), self.device)
        return ""

    def check(self) -> str:
        from ..service.doctor import examine, verdict

        findings = sorted(examine(self.store, self.device), key=lambda each: each.ok)
        rows = [(each.subject, "ok" if each.ok else "Failed", each.text) for each in findings]
        table = _table(("Check", "Result", "Details"), rows, [not each.ok for each in findings])
        return f"<p><b>{escape(verdict(findings))}</b></p>{table}"

    def jobs(self) -> str:
        jobs, ordering = JOBS.shown(self.store), any(not each.is_set() for each in list(self._ordering))
        shown = jobs[: sum(job.is_pending for job in jobs) + _ENDED_SHOWN]
        return (
            f"<p>{escape(self.state())}</p>" + "<p>Reading the checkpoint.</p>" * ordering + "".join(map(_job, shown))
        )

    def engines(self) -> tuple[str, list[str]]:
        """Return the table, and the names in it."""
        engines, unreadable = self.store.summaries()
        rows = [self._row(engine) for engine in sorted(engines, key=lambda engine: -engine.written)]
        rows += [(name, "", "", "", "", problem) for name, problem in unreadable.items()]
        header = "Engine", "Model", "Ranges", "Size", "Speed-up", "On this machine"
        table = _table(header, rows, [row[-1] != _USABLE for row in rows])
        return table if rows else "<p>No engines yet.</p>", [row[0] for row in rows]

    def _row(self, engine: Summary) -> tuple[str, ...]:
        spec, speedup = engine.spec, f"{engine.speedup:.2f}x" if engine.speedup else "not tuned"
        facts = str(spec.architecture), spec.coverage, f"{engine.size / 1e6:.1f} MB", speedup
        return engine.name, *facts, problem_of(self.store, engine, self.device) or _USABLE


def _job(job: Job) -> str:
    bar = f'<progress max="1" value="{job.progress:.2f}"></progress>' if job.state == RUNNING else ""
    return f'<p class="{"trt-failed" if job.state == FAILED else ""}">{escape(str(job))}</p>{bar}'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], failed: Iterable[bool]) -> str:
    def line(tag: str, cells: Sequence[str], is_failed: bool = False) -> str:
        own = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
        return f'<tr class="{"trt-failed" * is_failed}">{own}</tr>'

    return f"<table>{line('th', header)}{''.join(map(functools.partial(line, 'td'), rows, failed))}</table>"
