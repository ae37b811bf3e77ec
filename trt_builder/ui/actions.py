"""What the page's buttons do, and what it shows. All text is escaped here, and nothing here needs Gradio."""

import functools
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ..core.errors import BadProfile, NoEngineFits, summary
from ..core.host import Host
from ..core.profiles import Profile
from ..core.sizes import parse_span
from ..service.jobs import CANCELLED, DONE, FAILED, JOBS, RUNNING, Job
from ..service.listing import problem_of, speed_of
from ..service.orders import Target, rebuild, tune_now
from ..store import Store, Summary

DECLINED = "/"
"""In place of an engine's name, when the user has answered no."""
_ENDED_SHOWN = 3
_CANCELLED, _USABLE = "Cancelled. Engines that were already built stay as they are.", "usable"
_FAILED = "trt-failed"
_FIELDS = {"min_": "the smallest ", "max_": "the largest ", "batch_size": "batch size"}
"""The page's words for the names that the nodes' inputs have."""
_FLAG = re.compile(r"--(?:config|comfyui|store)\b")


def _reported(action: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(action)
    def run(*arguments: Any) -> str:
        try:
            return f"<p>{escape(action(*arguments))}</p>"
        except Exception as error:  # Gradio would show a bare "Error".
            return f'<p class="{_FAILED}" role="alert">{escape(_in_the_pages_words(error))}</p>'

    return run


def is_an_error(answer: str) -> bool:
    return answer.startswith(f'<p class="{_FAILED}"')


def _in_the_pages_words(error: Exception) -> str:
    text = summary(error)
    if isinstance(error, BadProfile):
        text = re.sub("|".join(_FIELDS), lambda found: _FIELDS[found[0]], text)
        return text[:1].upper() + text[1:]
    flag = _FLAG.search(text)
    return f"{text} To set {flag[0]}, end `trt-builder ui` and start it again." if flag else text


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

    @_reported
    def retry(self) -> str:
        failed = [job for job in JOBS.of(self.store) if job.has_failed]
        for job in failed:
            JOBS.retry(job)
        return "" if failed else "No job has failed."

    def clear(self) -> str:
        JOBS.clear(self.store)
        return ""

    @_reported
    def delete(self, engine: str | None) -> str:
        if engine == DECLINED:
            return ""
        engine = self._name(engine, "delete")
        JOBS.cancel(self.store, engine)
        self.store.remove(engine)
        return f"Deleted {engine}."

    @_reported
    def rebuild(self, engine: str | None) -> str:
        return self._order(rebuild, engine, "rebuild")

    @_reported
    def tune(self, engine: str | None) -> str:
        return self._order(tune_now, engine, "tune")

    def _order(self, order: Callable[..., Job], choice: str | None, verb: str) -> str:
        job = order(self.store, self._name(choice, verb), self.host_name, self.host(), self.device)
        return f"{job.action} is ordered. The jobs above show how far it is."

    def _name(self, choice: str | None, verb: str) -> str:
        """Return the name of the engine that was chosen from the list, or typed."""
        if not choice:
            raise NoEngineFits(f"Choose the engine to {verb}.")
        return next((x.name for x in self.store.summaries()[0] if _label(x) == choice), choice)

    def check(self) -> str:
        from ..service.doctor import examine, verdict

        findings = sorted(examine(self.store, self.device), key=lambda each: each.ok)
        rows = [(each.subject, "ok" if each.ok else "Failed", each.text) for each in findings]
        table = _table(("Check", "Result", "Details"), rows, [not each.ok for each in findings])
        return f"<p><b>{escape(verdict(findings))}</b></p>{table}"

    def jobs(self) -> str:
        jobs, ordering = JOBS.shown(self.store), any(not each.is_set() for each in list(self._ordering))
        older = [job for job in jobs if job.state in (DONE, CANCELLED)][_ENDED_SHOWN:]
        shown = [job for job in jobs if job not in older]
        return (
            f"<p>{escape(self.state())}</p>" + "<p>Reading the checkpoint.</p>" * ordering + "".join(map(_job, shown))
        )

    def engines(self) -> tuple[str, list[str]]:
        """Return the table, and the list to choose from."""
        engines, unreadable = self.store.summaries()
        engines = sorted(engines, key=lambda engine: -engine.written)
        rows = list(map(self._row, engines))
        rows += [(name, "", "", "", "", problem) for name, problem in unreadable.items()]
        header = "Engine", "Model", "Ranges", "Size", "Speed", "On this machine"
        table = _table(header, rows, [row[-1] != _USABLE for row in rows])
        return table if rows else "<p>No engines yet.</p>", [*map(_label, engines), *unreadable]

    def _row(self, engine: Summary) -> tuple[str, ...]:
        spec, speedup = engine.spec, speed_of(engine.speedup)
        facts = str(spec.architecture), spec.coverage, f"{engine.size / 1e6:.1f} MB", speedup
        return engine.name, *facts, problem_of(self.store, engine, self.device) or _USABLE


def _label(engine: Summary) -> str:
    """Return an engine's entry in the list. Its name has only the usual size."""
    return f"{engine.name} ({engine.spec.coverage})"


def _job(job: Job) -> str:
    bar = f'<progress max="1" value="{job.progress:.2f}"></progress>' if job.state == RUNNING else ""
    return f'<p class="{_FAILED * (job.state == FAILED)}">{escape(str(job))}</p>{bar}'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], failed: Iterable[bool]) -> str:
    def line(tag: str, cells: Sequence[str], is_failed: bool = False) -> str:
        own = "".join(f'<{tag} title="{x}">{escape(cell)}</{tag}>' for x, cell in zip(header, cells, strict=True))
        return f'<tr class="{_FAILED * is_failed}">{own}</tr>'

    return f"<table>{line('th', header)}{''.join(map(functools.partial(line, 'td'), rows, failed))}</table>"
