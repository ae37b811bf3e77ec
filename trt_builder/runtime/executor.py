"""The executor. Whatever runs on plans or as a CUDA graph is a segment, and is checked, and falls back, here."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.errors import Inaccurate, NotCovered, NotCoveredNow, is_interrupt, is_out_of_memory, summary
from ..core.host import Host
from ..core.lru import keep_recent
from ..core.reasons import Code, Reason
from ..cuda.graphed import BufferPool, GraphedCallable
from ..cuda.graphs import fill, give_back_memory, no_collection, own_stream
from ..cuda.timeline import ENGINE, Untimed
from ..weights.lease import Lease
from .binding import Binding, GraphCache
from .dispatch import Dispatch, Tally
from .guards.code import CodeGuards

MAX_VERDICTS, MAX_SHARED_GRAPHS = 256, 32
log = logging.getLogger(__name__)
Outputs = Sequence[Tensor]
Function = Callable[..., Outputs]
GraphPlace = tuple[GraphCache, Hashable]


@dataclass
class Outcome:
    """What the segments of one call did."""

    frozen: Hashable = None
    """As in `UNetCall`."""
    tally: Tally = field(default_factory=Tally)
    replays: int = 0
    streamed: int = 0
    reused: int = 0
    left_out: Counter[Reason] = field(default_factory=Counter)
    """How many ran in PyTorch, by reason."""
    remarks: set[Reason] = field(default_factory=set)
    warmed_up: dict[Hashable, Any] = field(default_factory=dict)
    traces: list[Any] = field(default_factory=list)
    """The binding and the trace of each traced block, in the order of their runs."""


class Segment(ABC):
    """Work that depends on its inputs and on leased weights alone: a network's call, a block, or a piece of one."""

    reference_first = False
    """Run PyTorch before a graph takes its memory, so that the two never add up."""
    runs_replacements = False
    """It calls whatever another pack has put in place of the host's functions."""
    dispatch: Dispatch | None = None
    """Of the latest `function`."""
    place: GraphPlace | None = None
    """Of the graph that it runs as."""

    def __init__(
        self, binding: Binding, lease: Lease, inputs: Sequence[Tensor], form: Hashable, weights: Hashable
    ) -> None:
        """`form` is equal for segments that differ only in the values of their inputs and weights."""
        self.binding, self.lease, self.inputs, self.form = binding, lease, inputs, form
        self.checks, self.refusals = binding.checks, binding.refusals
        self.check_key: Hashable = form, weights
        self.refusal_key: Hashable = self.check_key

    @abstractmethod
    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        """Return the work, with the weights of the lease that is held. It will be given `inputs`."""

    @abstractmethod
    def reference(self) -> Any:
        """Return what PyTorch gives, without changing the inputs."""

    @abstractmethod
    def check(self, outputs: Outputs, reference: Any) -> Any:
        """Raise if `outputs` are not accurate. What is returned is kept for `result`."""

    @abstractmethod
    def result(self, outputs: Outputs, checked: Any) -> Any:
        """Return the result as the caller expects it. `outputs` may be overwritten afterwards."""

    @abstractmethod
    def in_pytorch(self) -> Any:
        """Return the result without us."""

    def set_aside(self, cause: Reason | str) -> Reason:
        return Code.BLOCKS_SET_ASIDE(cause)

    def earlier_outputs(self) -> Outputs | None:
        """Return the outputs of an earlier run on the same inputs, if those were kept."""
        return None

    def wants_a_graph(self) -> bool:
        return True

    def graph_place(self) -> GraphPlace | None:
        """Return where its graph is kept, or None to run without one. The lease is held."""
        wanted = self.lease.addresses is not None and self.wants_a_graph()
        return (self.binding.graphs, (self.form, self.lease.addresses)) if wanted else None

    def graph_inputs(self) -> Sequence[Tensor]:
        """Return what is copied into its graph's buffers."""
        return self.inputs

    def input_buffers(self, pool: BufferPool) -> Sequence[Tensor]:
        return pool.like(self.graph_inputs(), "input", self.inputs[0].device)

    def capture(self, function: Function, inputs: Sequence[Tensor], outputs: Outputs, pool: BufferPool) -> Any:
        return GraphedCallable(function, inputs, outputs, pool)

    def replay(self, graph: Any) -> Outputs | None:
        """Replay a graph. Returns None if it has turned out not to suit such segments."""
        return graph(self.graph_inputs())


class Executor:
    """One for each network."""

    def __init__(self, host: Host, device: torch.device, pool: BufferPool | None = None) -> None:
        self._host, self._device, self._pool = host, device, pool or BufferPool()
        self.bindings: dict[Hashable, Binding] = {}
        self.copies: dict[Any, Tensor] = {}
        """See `Dispatch`."""
        self.shared_graphs = GraphCache(MAX_SHARED_GRAPHS)
        """Those that belong to no binding, since they take their weights as inputs."""
        self.timeline, self.code = Untimed(), CodeGuards(host)
        self.next_image()

    @property
    def holds_memory(self) -> bool:
        return bool(self.copies or self.shared_graphs) or any(binding.graphs for binding in self.bindings.values())

    def next_image(self) -> None:
        self._image, self.out_of_memory = object(), False

    def bind(self, key: Hashable, make: Callable[[], Binding], thorough: bool = True) -> Binding | Reason:
        """Return the binding for the layers as they are now, or why they run in PyTorch."""
        try:
            if key not in self.bindings or self.bindings[key].is_stale(thorough):
                self.bindings.pop(key, None)
                # A binding makes enough objects to set off several full collections.
                with no_collection(), self._host.own_memory():
                    self.bindings[key] = make()
        except Exception as error:
            return self._recover(error, Code.NOT_BOUND)
        return self.bindings[key].obstacle or self.bindings[key]

    def run(self, segment: Segment, outcome: Outcome) -> Any:
        """Run a segment, or PyTorch in its place. Raises only what the host raises without us."""
        with self._host.own_memory():
            return self._run_or_fall_back(segment, outcome)

    def _run_or_fall_back(self, segment: Segment, outcome: Outcome) -> Any:
        reason = Code.OUT_OF_MEMORY() if self.out_of_memory else segment.refusals.get(segment.refusal_key)
        lasting = False
        if reason is None:
            try:
                return self._run(segment, outcome)
            except Exception as error:  # The host's own code runs inside, and may raise anything.
                reason = self._recover(error, segment.set_aside)
                lasting = not self.out_of_memory and not isinstance(error, NotCoveredNow)
            if segment.place:
                segment.place[0].drop(segment.place[1])
        result = segment.in_pytorch()  # If this raises too, the fault lies in the call, and nothing is set aside.
        if lasting:
            keep_recent(segment.refusals, segment.refusal_key, reason, MAX_VERDICTS)
        outcome.left_out[reason] += 1
        return result

    def make_room(self) -> None:
        """Free our memory, and leave the rest of the image to PyTorch. The next one tries again."""
        log.warning("TRT Builder: %s", Code.OUT_OF_MEMORY().sentence)
        self.out_of_memory = True
        self.drop_graphs()

    def drop_graphs(self) -> None:
        for binding in self.bindings.values():
            binding.graphs.clear()
        self.shared_graphs.clear()
        self.copies.clear()
        give_back_memory(self._device)

    def _run(self, segment: Segment, outcome: Outcome) -> Any:
        unchecked = segment.check_key not in segment.checks
        if not unchecked and (earlier := segment.earlier_outputs()) is not None:
            outcome.reused += 1
            return segment.result(earlier, segment.checks[segment.check_key])
        reference = self._reference(segment) if unchecked and segment.reference_first else None
        with self.timeline.on(ENGINE), torch.inference_mode(), segment.lease.held(outcome.frozen):
            outputs, tally, replayed = self._compute(segment, outcome)
        if unchecked:
            checked = segment.check(outputs, reference if segment.reference_first else self._reference(segment))
            keep_recent(segment.checks, segment.check_key, checked, MAX_VERDICTS)
        result = segment.result(outputs, segment.checks[segment.check_key])
        outcome.tally.add(tally)
        outcome.replays += replayed
        outcome.streamed += bool(segment.lease.streamed)
        return result

    def _reference(self, segment: Segment) -> Any:
        guard, root = self.code.current, segment.binding.root
        reference = guard.record(segment.reference, root)
        if not segment.runs_replacements and (replaced := guard.replaced.get(type(root))):
            raise NotCovered(next(iter(replaced.values())))
        return reference

    def _compute(self, segment: Segment, outcome: Outcome) -> tuple[Outputs, Tally, bool]:
        while place := segment.graph_place():
            graphs, key = segment.place = place
            if (entry := graphs.get(key, self._image, lambda: self._capture(segment, outcome))) is None:
                break
            if (outputs := segment.replay(entry[0])) is not None:
                return outputs, entry[1], True
            graphs.drop(key)
        function = segment.function(segment.inputs, graphed=False)
        return function(*segment.inputs), _tally_of(segment), False

    def _capture(self, segment: Segment, outcome: Outcome) -> tuple[Any, Tally, Dispatch | None] | None:
        """Return the graph, what it runs, and the owner of its kernels."""
        inputs = segment.input_buffers(self._pool)
        fill(inputs, segment.graph_inputs())
        function, dispatch = segment.function(inputs, graphed=True), segment.dispatch
        if dispatch:
            dispatch.warmed_up = outcome.warmed_up
        with own_stream(self._device):
            outputs = [torch.empty_like(output, device="meta") for output in function(*inputs)]
        tally = _tally_of(segment)
        if dispatch:
            dispatch.warmed_up, dispatch.tally = None, Tally()
        try:
            with self._host.capturing():
                return segment.capture(function, inputs, outputs, self._pool), tally, dispatch
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.debug("A capture failed", exc_info=True)
            outcome.remarks.add(Code.CAPTURE_FAILED(summary(error)))
            return None

    def _recover(self, error: Exception, otherwise: Callable[[Reason | str], Reason]) -> Reason:
        """Clean up after an error, and return why the work runs in PyTorch."""
        if is_interrupt(error):
            raise error
        self._host.after_error(error)
        log.debug("Falling back to PyTorch", exc_info=True)
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)
            self.make_room()
            return Code.OUT_OF_MEMORY()
        if isinstance(error, NotCovered):
            return error.reason
        return otherwise(error.reason if isinstance(error, Inaccurate) else summary(error))


def _tally_of(segment: Segment) -> Tally:
    return segment.dispatch.tally if segment.dispatch else Tally()
