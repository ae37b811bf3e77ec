"""A block as a segment that runs its FX graph: parts on plans, and call-outs between them."""

import functools
import inspect
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...core.errors import NotCovered, is_interrupt
from ...core.open_sizes import evaluate, holds
from ...core.reasons import Code, Reason
from ...cuda.timeline import CALL_OUTS
from ...cuda.torch_api import in_callers_mode
from ...graph.block import BlockGraph, OtherResult
from ...graph.call_outs import FUNCTION, OBJECT, CallOut
from ...graph.part import TracedPart
from ...weights.lease import Lease, Weights
from ..dispatch import Dispatch
from ..executor import Function, Outputs, Segment
from ..guards.code import ATTENTION
from ..guards.patches import foreign_origin
from ..network import EngineInUse
from .asked import AskedAttention
from .attention import Attention
from .binding import TracedBinding
from .call import TracedCall, note_attention, samples_of
from .check import Aliases, BlockCheck
from .chunks import by_chunk

# All of a block's Python, with its guards and its lease, over that which launches its kernels.
_PYTHON_OVER_LAUNCH = 1.6
MAX_GRAPH_BYTES = 256 << 20


class TracedBlock(Segment):
    binding: TracedBinding
    runs_replacements = True

    def __init__(
        self, binding: TracedBinding, call: TracedCall, kind: str, graph: BlockGraph, using: EngineInUse
    ) -> None:
        self._call, self._kind, self._graph, self._using = call, kind, graph, using
        self._host, self.binding = using.network.host, binding
        self._asked = AskedAttention(binding, call, graph, using)
        self._foreign = self._patches()
        """Each target that is not known to be pure, with the reason."""
        self._symbols = symbols = graph.solve(call.sizes)
        variant = using.id, graph.id, *self._foreign, *self._asked.preferred.items()
        inputs = [call.leaves.tensors[at] for at in graph.inputs]
        # The host brings weights of its own to the card in a call-out, so none of ours are held across one.
        lease = _ByPart() if self._foreign else binding.lease()
        super().__init__(binding, lease, inputs, (variant, call.sizes), using.weights)
        if not binding.refusals:  # One block then stands for its kind, at every size that broadcasts alike.
            ones = *(size == 1 for size in call.sizes), *(holds(each, symbols) for each in graph.sizes.assumptions)
            self.checks, self.check_key = using.network.lasting_checks, (binding.kind, variant, ones, using.weights)
        self._check: BlockCheck | None = None
        self._is_replayed, self.has_other_results = False, False

    @property
    def is_unchecked(self) -> bool:
        return self.check_key not in self.checks and self.refusal_key not in self.refusals

    def run_host_if_unchecked(self) -> None:
        """Run the host's block for the check. This comes before the executor."""
        if self.is_unchecked:
            self._fetch_weights()
            self._check = BlockCheck(self.binding, self._call, self._graph, [*self._foreign], self._using)
            self.inputs = [self._check.inputs[at] for at in self._graph.inputs]

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        samples = self._check.samples if self._check and not graphed else None
        call, binding, hook = self._call, self.binding, self._call.hook(samples)
        self.dispatch = dispatch = self._dispatch(graphed)
        install = nullcontext if self._foreign else binding.installer()

        def part(part: TracedPart, given: list[Tensor]) -> Outputs:
            with binding.holding(part.layers if self._foreign else ()) as streamed:
                self.lease.streamed |= streamed
                return by_chunk(dispatch, part, binding.replica, given)

        def call_out(out: CallOut, tensors: list[Tensor], numbers: list[int]) -> Any:
            function, patch = call.function_of(out.target), self._foreign.get(out.target)
            if reason := patch or out.reason:
                dispatch.tally.in_pytorch.add((reason, _title(out.target, function)))
            attention = Attention(out, tensors) if out.heads else None
            if samples is not None and not patch:
                note_attention(samples, samples_of((attention.finish(dispatch, False) if attention else tensors)[:3]))
            is_hosts = not patch and self._host.is_attention(function)
            if attention and is_hosts and (result := self._asked.attend(dispatch, out, attention)) is not None:
                return call.split(result)
            tensors = attention.finish(dispatch) if attention else tensors
            args, kwargs = call.join(out.arguments, tensors, numbers)
            if not patch:
                return call.split(function(*args, **kwargs))
            with self._using.network.executor.timeline.on(CALL_OUTS):
                return call.split(hook(out.target, function, *args, **kwargs))

        def run(*given: Tensor) -> Outputs:
            started = time.perf_counter()
            try:
                with install():
                    outputs, self._symbols = self._graph.run(given, call.sizes, part, call_out)
            except OtherResult:
                self.has_other_results = True
                raise
            if not dispatch.tally.plan_runs:  # The host's own block is then the faster.
                raise NotCovered(self._using.engine.why_no_plan(self._kind))
            if not (graphed or self._foreign or self._check):
                self._using.engine.note_launch(self._graph.id, 1000 * (time.perf_counter() - started))
            return outputs

        return run

    def wants_a_graph(self) -> bool:
        """Tell whether to replay. That copies inputs and results, so it is left out while Python can afford to."""
        can_afford = self.graph_key in self.binding.graphs and self._using.network.backlog.is_long()
        return not can_afford and self._is_short()

    def replay(self, graph: Any) -> Outputs | None:
        self._is_replayed = True
        return super().replay(graph)

    def reference(self) -> list[Tensor]:
        assert self._check is not None
        return self._check.reference(self._numbers())

    def check(self, outputs: Outputs, reference: list[Tensor]) -> Aliases:
        assert self._check is not None
        if self._is_replayed:  # A graph shows nothing of what its attentions are given.
            with torch.inference_mode(), self.lease.held():
                self.function(self.inputs, graphed=False)(*self.inputs)
        return self._check.require(outputs, reference, self._asked.was_lossy)

    def result(self, outputs: Outputs, checked: Aliases) -> Any:
        """Return the result, and write into the inputs as the host's block does: step caches can see that."""
        graph, inputs = self._graph, self._call.leaves.tensors
        returned = {pair[0]: pair[1] for pair in graph.returned} | checked
        handed_over = Tensor.clone if self._is_replayed else in_callers_mode
        results = [
            inputs[returned[at]] if at in returned else handed_over(outputs[number])
            for at, number in enumerate(graph.results)
        ]
        written = [*graph.written, *((which, graph.results[at]) for at, which in checked.items())]
        for at, number in written:  # Last, so that a failure leaves the inputs for the host's block.
            inputs[at].copy_(outputs[number])
        if self.binding.graphs:
            self._using.network.backlog.add_block(self._card_ms)
        return self._call.join(graph.signature, results, self._numbers())

    def in_pytorch(self) -> Any:
        return self._check.result if self._check else self._call.run_host(self.binding.reasons)

    def _fetch_weights(self) -> None:
        """Have the LoRAs merged as for every other block, before the host's run would do that its own way."""
        engine, lease = self._using.engine, self.binding.lease()
        try:
            with torch.inference_mode(), ExitStack() as stack:
                engine.with_own_caches(self.binding.kind, lambda: stack.enter_context(lease.held()))
        except Exception as error:  # The run meets it again, and falls back.
            if is_interrupt(error):
                raise
            self._host.after_error(error)

    def _dispatch(self, graphed: bool) -> Dispatch:
        dtype = getattr(torch, self._using.network.dtype)
        return Dispatch(self._using.engine, {self.binding.replica: self._kind}, dtype, is_graphed=graphed)

    def _is_short(self) -> bool:
        """Tell whether a block takes the card less time than its Python. Only then does a graph pay."""
        using = self._using
        if not (using.allows_graphs and using.engine.can_be_captured):
            return False
        if not self._asked.allows_a_graph(is_first_call=self._check is not None):
            return False
        if sum(each.nbytes for each in self.inputs) >= MAX_GRAPH_BYTES:
            return False
        return self._card_ms <= _PYTHON_OVER_LAUNCH * using.engine.launch_ms(self._graph.id)

    @functools.cached_property
    def _card_ms(self) -> float:
        """An estimate, from the engine's timings."""
        timed = sum(share * self._using.engine.typical_ms(self._kind, name) for name, share in self._graph.timed)
        return timed * self._graph.growth(self._call.sizes)

    def _patches(self) -> dict[str, Reason]:
        using, found = self._using, dict[str, Reason]()
        chosen = self._host.attention(self._call.options or {})
        replaced = using.network.executor.code.current.replaced.get(type(self.binding.root), {}).get(ATTENTION)
        named = (each for each in (chosen, replaced, *self._asked.preferred.values()) if isinstance(each, Reason))
        other = next(named, None if chosen == using.attention else Code.ATTENTION_CHANGED())
        for out in {out.target: out for out in self._graph.calls}.values():
            kind, function = out.target.partition(" ")[0], self._call.function_of(out.target)
            if kind == FUNCTION:
                origins = (foreign_origin(each, self._host.package) for each in (function, inspect.unwrap(function)))
                reason = next((Code.FUNCTION_REPLACED(origin, "attention") for origin in origins if origin), other)
            elif kind == OBJECT:
                reason = Code.FOREIGN_OBJECT(foreign_origin(function, ()) or "a node")
            else:
                reason = out.reason or self.binding.reasons[out.target]
            found |= {out.target: reason} if reason else {}
        return found

    def _numbers(self) -> list[int]:
        return [evaluate(each, self._symbols) for each in self._graph.numbers]


def _title(target: str, function: Any) -> str:
    kind, _, name = target.partition(" ")
    if kind == OBJECT:
        return f"the function {getattr(function, '__name__', type(function).__name__)}"
    return "attention" if kind == FUNCTION else name.rpartition(":")[2]


class _ByPart(Lease):
    """The lease of a block whose parts each take their own. It holds nothing, and so allows no graph."""

    def held(self, unchanged: Any = None) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> Weights:
        return {}
