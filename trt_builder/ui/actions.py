"""What the page's buttons do, and what it shows. All text is escaped here, and nothing here needs Gradio."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from .. import backends
from ..core.errors import NoEngineFits, TRTBuilderError, summary
from ..core.host import Host
from ..core.profiles import Profile
from ..core.sizes import parse_span
from ..service.jobs import FAILED, JOBS, Job
from ..service.orders import Target, rebuild
from ..store import Store, Summary

_JOBS_SHOWN = 6


def _reported(action: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(action)
    def run(*arguments: Any) -> str:
        try:
            return f"<p>{escape(action(*arguments))}</p>"
        except (TRTBuilderError, OSError) as error:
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

    @_reported
    def build(self, checkpoint: str, width: str, height: str, images: str, backend: str) -> str:
        spans = parse_span("The width", width), parse_span("The height", height), parse_span("The batch size", images)
        profile = Profile.of(*spans)
        job = self.target(checkpoint).build(profile, backend)
        return f"{job.name} is being built in the background." if job.is_pending else str(job)

    @_reported
    def cancel(self) -> str:
        count = sum(job.is_pending for job in JOBS.of(self.store))
        JOBS.cancel_all(self.store)
        return "Cancelled. Nothing was left behind." if count else "Nothing is being built."

    @_reported
    def delete(self, engine: str | None) -> str:
        if not engine:
            raise NoEngineFits("Choose the engine to delete.")
        JOBS.cancel(self.store, engine)
        self.store.remove(engine)
        return f"Deleted {engine}."

    @_reported
    def rebuild(self, engine: str | None) -> str:
        if not engine:
            raise NoEngineFits("Choose the engine to rebuild.")
        job = rebuild(self.store, engine, self.host_name, self.host(), self.device)
        return f"{job.name} is being built in the background."

    def check(self) -> str:
        from ..service.doctor import examine

        rows = [(each.subject, "ok" if each.ok else "Failed", each.text) for each in examine(self.store, self.device)]
        return _table(("Check", "Result", "Details"), rows)

    def jobs(self) -> str:
        return f"<p>{escape(self.state())}</p>" + "".join(map(_job, JOBS.of(self.store)[-_JOBS_SHOWN:]))

    def engines(self) -> tuple[str, list[str]]:
        """The table, and the names in it."""
        engines, unreadable = self.store.summaries()
        rows = [self._row(engine) for engine in sorted(engines, key=lambda engine: -engine.written)]
        rows += [(name, "", "", "", "", "", problem) for name, problem in unreadable.items()]
        header = "Engine", "Model", "Ranges", "Size", "Speed-up", "Error", "On this machine"
        return _table(header, rows) if rows else "<p>No engines yet.</p>", [row[0] for row in rows]

    def _row(self, engine: Summary) -> tuple[str, ...]:
        spec, speedup = engine.spec, f"{engine.speedup:.2f}x" if engine.speedup else "not tuned"
        facts = str(spec.architecture), spec.coverage, f"{engine.size / 1e6:.1f} MB", speedup, f"{engine.error:.1e}"
        return engine.name, *facts, backends.mismatch(spec, self.device) or "usable"


def _job(job: Job) -> str:
    bar = f'<progress max="1" value="{job.progress:.2f}"></progress>' if job.is_pending else ""
    return f'<p class="{"trt-failed" if job.state == FAILED else ""}">{escape(str(job))}</p>{bar}'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
