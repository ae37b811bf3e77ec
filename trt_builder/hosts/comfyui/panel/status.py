"""Noting what a node does: each image, and that it can do nothing for a model."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ....core.errors import BadProfile, NoEngineFits, NotCovered, TRTBuilderError, UnknownOption, is_interrupt, summary
from ....cuda.timeline import Timeline, Untimed
from ....runtime.accelerator import Accelerator
from .. import running
from ..weights.allocation_graph import end_node, nested_pauses
from . import benchmark, runs
from .node_states import Image, state_of

log = logging.getLogger(__name__)


@contextmanager
def passing_through(node_id: str | None, outcome: str = "PyTorch runs.", stop: bool = False) -> Iterator[None]:
    """Have a node say why it does nothing, and go on. Only a wrong input leaves this as an error, unless `stop`."""
    try:
        yield
    except Exception as error:  # A model may be anyone's, and raise anything as it is looked at.
        if is_interrupt(error):
            raise
        state = state_of(node_id)
        if stop or isinstance(error, BadProfile | UnknownOption | NoEngineFits):
            state.message, state.has_raised = summary(error), True
            raise
        said = error.reason.sentence if isinstance(error, NotCovered) else summary(error)
        log.info("TRT Builder: %s %s", outcome, said, exc_info=not isinstance(error, TRTBuilderError))
        state.message = f"{outcome} {said}"


class Status:
    def __init__(self, node_id: str | None) -> None:
        self.node_id, self._logged = node_id, ""

    def render(self, accelerator: Accelerator, work: Callable[[], Any], size: Hashable = None) -> Any:
        """Run one image. The host counts as busy meanwhile."""
        if accelerator.in_image:
            return work()
        token, executor, started = object(), accelerator.network.executor, time.time()
        timeline = executor.timeline = Timeline(accelerator.network.device)
        running.sampling.add(token)
        try:
            with nested_pauses():
                result = accelerator.render(work, before_retry=end_node)
        except TRTBuilderError as error:
            state_of(self.node_id).message = str(error)
            raise
        finally:
            running.sampling.discard(token)
            executor.timeline = Untimed()
        if not benchmark.is_running():
            self._note(accelerator, timeline, started, size)
        return result

    def _note(self, accelerator: Accelerator, timeline: Timeline, started: float, size: Hashable) -> None:
        target, report, state = accelerator.selector.target, accelerator.report, state_of(self.node_id)
        key = size, *((name, report.speedups.get(name)) for name in report.engines)
        state.image = Image(target.architecture, report, timeline, started, key)
        state.message, state.advice = "", target.advice()
        runs.note(report)
        if size is not None:
            benchmark.remember_image(state.image)
        if str(report) != self._logged:
            log.info("TRT Builder: %s", str(report).replace("\n", " "))
        self._logged = str(report)
