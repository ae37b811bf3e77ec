"""Noting what a node does: each pass, and that it can do nothing for a model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....core.errors import BadProfile, NoEngineFits, NotCovered, TRTBuilderError, UnknownOption, is_interrupt, summary
from ....core.policy import BUILD
from ....cuda.timeline import Timeline, Untimed
from ....runtime.accelerator import Accelerator
from .. import running
from ..weights.allocation_graph import end_node, nested_pauses
from . import runs
from .benchmark import Sampling
from .node_states import state_of
from .passes import Pass, Passes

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
        if node_id is None:
            runs.tell(state.message)


class Status:
    """One loader's. The switch's loaders have no id."""

    def __init__(self, node_id: str | None) -> None:
        self.node_id = node_id

    def render(self, accelerator: Accelerator, work: Callable[[], Any], sampling: Sampling | None = None) -> Any:
        """Run one pass. The host counts as busy meanwhile. With `sampling`, the pass can be measured later."""
        if accelerator.in_image:
            return work()
        token, executor = object(), accelerator.network.executor
        timeline = executor.timeline = Timeline(accelerator.network.device)
        running.sampling.add(token)
        with runs.joined() as run:
            try:
                with nested_pauses():
                    result = accelerator.render(work, before_retry=end_node)
            except TRTBuilderError as error:
                if not run.measures:
                    state_of(self.node_id).message = str(error)
                raise
            finally:
                running.sampling.discard(token)
                executor.timeline = Untimed()
            target, orders = accelerator.selector.target, accelerator.selector.preferences.when_no_engine_fits == BUILD
            new = Passes(run, self.node_id is not None, orders, target.advice())
            done = Pass(target.architecture, accelerator.report, timeline, sampling.work if sampling else None)
            passes = run.add(self.node_id or self, new, done, sampling)
            if not run.measures:
                state = state_of(self.node_id)
                state.passes, state.message = passes, ""
        return result
