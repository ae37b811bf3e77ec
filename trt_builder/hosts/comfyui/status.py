"""What a node shows: after each image, and when it can do nothing for a model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ... import backends
from ...core.errors import BadProfile, NoEngineFits, TRTBuilderError, UnknownOption, is_interrupt, summary
from ...runtime.accelerator import Accelerator
from ...service.jobs import JOBS, Job
from . import running

log = logging.getLogger(__name__)


@contextmanager
def passing_through(node_id: str | None, outcome: str = "PyTorch runs.", stop: bool = False) -> Iterator[None]:
    """Only a wrong input leaves this as an error, unless `stop`. Else the node says why, and the workflow goes on."""
    try:
        yield
    except Exception as error:  # A model may be anyone's, and raise anything as it is looked at.
        if is_interrupt(error):
            raise
        if stop or isinstance(error, BadProfile | UnknownOption | NoEngineFits):
            running.show(node_id, summary(error))
            raise
        log.info("TRT Builder: %s %s", outcome, summary(error), exc_info=not isinstance(error, TRTBuilderError))
        running.show(node_id, f"{outcome} {summary(error)}")


class Status:
    def __init__(self, node_id: str | None) -> None:
        self.node_id, self._logged = node_id, ""

    def render(self, accelerator: Accelerator, work: Callable[[], Any]) -> Any:
        """One image. The host counts as busy meanwhile."""
        token = object()
        running.sampling.add(token)
        try:
            result = accelerator.render(work)
            self._show(accelerator)
            return result
        except TRTBuilderError as error:
            running.show(self.node_id, str(error))
            raise
        finally:
            running.sampling.discard(token)

    def _show(self, accelerator: Accelerator) -> None:
        target, report, node_id = accelerator.chooser.target, accelerator.report, self.node_id
        if target.device.type == "cuda" and (problem := backends.tensorrt_problem()):
            report.note(problem)
        text = str(report)
        if text != self._logged:
            log.info("TRT Builder: %s", text.replace("\n", " "))
        self._logged = text
        running.show(node_id, text)

        def show_job(job: Job) -> None:
            if not job.is_pending:
                running.show(node_id, f"{running.statuses.get(node_id or '', text)}\n{job}")

        for job in JOBS.pending(target.store):
            if job.request.spec.architecture.id == target.architecture.id:
                job.listen(node_id, show_job)
