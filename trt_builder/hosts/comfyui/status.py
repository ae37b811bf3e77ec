"""What a loader node shows after each image."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ... import backends
from ...core.errors import TRTBuilderError
from ...runtime.accelerator import Accelerator
from ...service.jobs import JOBS, Job
from . import running

log = logging.getLogger(__name__)


class Status:
    def __init__(self, node_id: str | None) -> None:
        self._node_id, self._logged = node_id, ""

    @contextmanager
    def image(self, accelerator: Accelerator) -> Iterator[None]:
        """The host counts as busy meanwhile."""
        token = object()
        running.sampling.add(token)
        try:
            with accelerator.image():
                yield
            self._show(accelerator)
        except TRTBuilderError as error:
            running.show(self._node_id, str(error))
            raise
        finally:
            running.sampling.discard(token)

    def _show(self, accelerator: Accelerator) -> None:
        chooser, report, node_id = accelerator.chooser, accelerator.report, self._node_id
        if chooser.device.type == "cuda" and (problem := backends.tensorrt_problem()):
            report.note(problem)
        text = str(report)
        if text != self._logged:
            log.info("TRT Builder: %s", text.replace("\n", " "))
        self._logged = text
        running.show(node_id, text)

        def show_job(job: Job) -> None:
            if not job.is_pending:
                running.show(node_id, f"{running.statuses.get(node_id or '', text)}\n{job}")

        for job in JOBS.pending(chooser.store):
            if job.request.spec.architecture.id == chooser.architecture.id:
                job.listen(node_id, show_job)
