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
from ...cuda.timing import upload_ms
from ...cuda.torch_api import in_callers_mode
from ...graph.block import BlockGraph, OtherResult
from ...graph.call_outs import FUNCTION, OBJECT, CallOut
from ...graph.part import TracedPart
from ...weights.lease import Lease, Weights
from ..dispatch import Dispatch
from ..executor import Function, GraphPlace, Outputs, Segment
from ..guards.code import ATTENTION
from ..guards.patches import foreign_origin
from ..network import EngineInUse
from .asked import AskedAttention
from .attention import Attention
from .binding import TracedBinding
from .call import TracedCall, note_attention, samples_of
from .check import Aliases, BlockCheck
from .chunks import by_chunk
from .prompt_work import KeptRun
from .replays import SHARED, BlockCost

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
        self._work = variant, *(each.shape for each in inputs), *map(symbols.get, graph.symbols_read)
        """Equal for blocks that launch the same kernels."""
        if not binding.refusals:  # One block then stands for its kind, at every size that broadcasts alike.
            ones = *(size == 1 for size in call.sizes), *(holds(each, symbols) for each in graph.sizes.assumptions)
            self.checks, self.check_key = using.network.lasting_checks, (binding.kind, variant, ones, using.weights)
        self._check: BlockCheck | None = None
        self._is_replayed, self._is_recheck, self.has_other_results = False, False, False
        may_repeat = using.prompt and not self._foreign and using.network.prompt_work.may_repeat(binding.kind)
        self._repeats = (using.prompt, self.form, using.weights) if may_repeat else None
        """Equal for its calls that may have the same result."""
        self._copied: list[Tensor] = []
        """Its weights, if it runs as its kind's shared graph."""

    @property
    def is_unchecked(self) -> bool:
        return self.check_key not in self.checks and self.refusal_key not in self.refusals

    def earlier_outputs(self) -> Outputs | None:
        kept, binding = self._using.network.prompt_work, self.binding
        if not (self._repeats and (run := kept.find(binding.root, binding.kind, self._repeats, self.inputs))):
            return None
        self._symbols, self._is_replayed = run.symbols, True
        return run.outputs

    def run_host_if_unchecked(self) -> None:
        """Run the host's block for the check. This comes before the executor."""
        if self.is_unchecked:
            self._fetch_weights()
            # With only other weights, the host calls the same functions, and the graphs are those that were checked.
            self._is_recheck = any(key[:-1] == self.check_key[:-1] for key in self.checks)  # type: ignore[index]
            facts = self.binding, self._call, self._graph, [*self._foreign], self._using
            self._check = BlockCheck(*facts, records=not self._is_recheck)
            self.inputs = [self._check.inputs[at] for at in self._graph.inputs]

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        samples = self._check.samples if self._check and not graphed else None
        call, binding, hook = self._call, self.binding, self._call.hook(samples)
        self.dispatch = dispatch = self._dispatch(graphed)
        count, is_timed = len(self.inputs), not (graphed or self._foreign or self._check)
        copies = binding.by_layer(inputs[count:]) if inputs[count:] else None
        install = nullcontext if self._foreign else binding.installer(copies)

        def part(part: TracedPart, given: list[Tensor]) -> Outputs:
            with binding.holding(part.layers if self._foreign else ()) as streamed:
                self.lease.streamed += streamed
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
                with install(), self._using.network.replays.times.timing(self._work) if is_timed else nullcontext():
                    outputs, self._symbols = self._graph.run(given[:count], call.sizes, part, call_out)
            except OtherResult:
                self.has_other_results = True
                raise
            if not dispatch.tally.plan_runs:  # The host's own block is then the faster.
                raise NotCovered(self._using.engine.why_no_plan(self._kind))
            if is_timed:
                self._using.engine.note_launch(self._graph.id, 1000 * (time.perf_counter() - started))
            return outputs

        return run

    def graph_place(self) -> GraphPlace | None:
        network, binding, self._copied = self._using.network, self.binding, []
        if not self._is_short:
            return None
        own = self.form, self.lease.addresses
        has_own = None if own[1] is None else own in binding.graphs
        chosen = network.replays.choose(self._work, network.images, self._cost, has_own, binding.weight_bytes)
        if chosen != SHARED:
            return (binding.graphs, own) if chosen else None
        self._copied = binding.listed(self.lease.weights())
        return network.executor.shared_graphs, (binding.kind, self._work, *((x.dtype, x.shape) for x in self._copied))

    def graph_inputs(self) -> Sequence[Tensor]:
        return [*self.inputs, *self._copied]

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
        network, binding, graph, inputs = self._using.network, self.binding, self._graph, self._call.leaves.tensors
        if self._repeats and not self._asked.was_lossy and network.prompt_work.may_repeat(binding.kind):
            network.prompt_work.keep(binding.root, self._repeats, KeptRun(self.inputs, outputs, self._symbols))
        returned = {pair[0]: pair[1] for pair in graph.returned} | checked
        handed_over = Tensor.clone if self._is_replayed else in_callers_mode
        results = [
            inputs[returned[at]] if at in returned else handed_over(outputs[number])
            for at, number in enumerate(graph.results)
        ]
        written = [*graph.written, *((which, graph.results[at]) for at, which in checked.items())]
        for at, number in written:  # Last, so that a failure leaves the inputs for the host's block.
            inputs[at].copy_(outputs[number])
        if network.executor.shared_graphs or binding.graphs:
            network.replays.backlog.add_block(min(self._cost.card_ms, self._estimated_ms))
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

    @functools.cached_property
    def _is_short(self) -> bool:
        """Whether a block takes the card less time than its Python, and can be captured. Only then does a graph pay."""
        using = self._using
        if self._foreign or self._is_recheck or not (using.allows_graphs and using.engine.can_be_captured):
            return False
        if self._repeats and using.network.prompt_work.is_steady(self.binding.root):  # It runs once for an image.
            return False
        if self._cost.spare_ms < 0 or sum(each.nbytes for each in self.inputs) >= MAX_GRAPH_BYTES:
            return False
        return self._asked.allows_a_graph(is_first_call=self._check is not None)

    @functools.cached_property
    def _cost(self) -> BlockCost:
        """By real runs, and until one has ended, by the engine's timings. A block may wait longer for its weights."""
        network, launch_ms = self._using.network, self._using.engine.launch_ms(self._graph.id)
        computing = network.replays.times.ms(self._work) or self._estimated_ms
        return BlockCost(launch_ms, max(computing, upload_ms(self.lease.streamed, network.device)))

    @functools.cached_property
    def _estimated_ms(self) -> float:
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
