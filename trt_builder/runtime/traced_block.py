"""A block as a segment that runs its program: parts on plans, and call-outs between them."""

import functools
import inspect
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCovered
from ..core.open_sizes import Symbols, evaluate, holds
from ..cuda.timeline import CALL_OUTS
from ..cuda.torch_api import in_callers_mode
from ..models import accuracy
from ..models.parts import Run
from ..models.transformer.arguments import named
from ..models.transformer.graph import TracedPart
from ..models.transformer.program import FUNCTION, CallOut, OtherResult, Program
from ..weights.lease import Lease, Weights
from .executor import Function, Outputs, Segment
from .guards.patches import foreign_origin
from .network import EngineInUse
from .traced_binding import TracedBinding
from .traced_call import Samples, TracedCall

# All of a block's Python, with its guards and its lease, over that which launches its kernels.
_PYTHON_OVER_LAUNCH = 1.6
MAX_GRAPH_BYTES = 256 << 20


class TracedBlock(Segment):
    binding: TracedBinding

    def __init__(
        self, binding: TracedBinding, call: TracedCall, kind: str, program: Program, using: EngineInUse
    ) -> None:
        self._call, self._kind, self._program, self._using = call, kind, program, using
        self._host = host = using.network.host
        attends_as_set = host.attention(call.options or {}) == using.attention
        self._foreign = [each for each in program.targets if not (attends_as_set and self._is_pure(each))]
        symbols: Any = program.solve(call.sizes)
        self._symbols: Symbols = symbols
        variant = using.id, program.id, *self._foreign
        inputs = [call.leaves.tensors[at] for at in program.inputs]
        # The host brings weights of its own to the card in a call-out, so none of ours are held across one.
        lease = _ByPart() if self._foreign else binding.lease()
        super().__init__(binding, lease, inputs, (variant, call.sizes), using.weights)
        if not binding.refusals:  # One block then stands for its kind, at every size that broadcasts alike.
            ones = *(size == 1 for size in call.sizes), *(holds(each, symbols) for each in program.assumptions)
            self.checks, self.check_key = using.network.lasting_checks, (binding.kind, variant, ones, using.weights)
        self._before: list[Tensor] = []
        self._hosts: list[Any] = []
        self._theirs: Samples = {}
        self._ours: Samples | None = None
        self._is_replayed, self.has_other_results = False, False

    def run_host_if_unchecked(self) -> None:
        """Before the executor, and on the real arguments: it is the result if the check fails."""
        if self.check_key not in self.checks and self.refusal_key not in self.refusals:
            self._before, self._ours = [tensor.clone() for tensor in self._call.leaves.tensors], {}
            self.inputs = [self._before[at] for at in self._program.inputs]
            self._hosts.append(self._call.run_host(self._foreign, self._theirs))

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        call, binding, tap = self._call, self.binding, self._call.tap(self._ours)
        self.dispatch = dispatch = self._using.dispatch({binding.replica: self._kind})
        install = nullcontext if self._foreign else binding.installer()

        def part(part: TracedPart, given: list[Tensor]) -> Outputs:
            with binding.holding(part.layers if self._foreign else ()) as streamed:
                self.lease.streamed |= streamed
                return dispatch.part(part, binding.replica, *given)

        def call_out(out: CallOut, tensors: list[Tensor], numbers: list[int]) -> Any:
            kind, _, name = out.target.partition(" ")
            function = named(name) if kind == FUNCTION else call.function_of(out.target)
            if out.heads and out.target not in self._foreign and self._host.is_attention(function):
                return call.split(attention(dispatch, binding.replica, out, tensors))
            args, kwargs = call.join(out.arguments, tensors, numbers)
            if out.target not in self._foreign:
                return call.split(function(*args, **kwargs))
            with self._using.network.executor.timeline.on(CALL_OUTS):
                return call.split(tap(out.target, function, *args, **kwargs))

        def run(*given: Tensor) -> Outputs:
            started = time.perf_counter()
            try:
                with install():
                    outputs, self._symbols = self._program.run(given, call.sizes, part, call_out)
            except OtherResult:
                self.has_other_results = True
                raise
            if not dispatch.tally.plan_runs:  # The host's own block is then the faster.
                raise NotCovered(self._using.engine.why_no_plan(self._kind))
            if not (graphed or self._foreign):
                self._using.engine.note_launch(self._program.id, 1000 * (time.perf_counter() - started))
            return outputs

        return run

    def wants_a_graph(self) -> bool:
        """A replay costs the card copies of the inputs and results, so it is left out while Python can afford to."""
        can_afford = self.graph_key in self.binding.graphs and self._using.network.backlog.is_long()
        return not can_afford and self._is_short()

    def replay(self, graph: Any) -> Outputs | None:
        self._is_replayed = True
        return super().replay(graph)

    def reference(self) -> list[Tensor]:
        signature, leaves = self._call.split(self._hosts[0])
        if signature != self._program.signature or leaves.numbers != self._numbers():
            raise NotCovered("they return something else than when they were traced")
        return self._compared(leaves.tensors, self._call.leaves.tensors, self._theirs)

    def check(self, outputs: Outputs, reference: list[Tensor]) -> None:
        program, values = self._program, dict(zip(self._program.outputs, outputs, strict=True))
        written = {at: values[number] for at, number in program.written}
        ours = self._compared([values[number] for number in program.results], written, self._ours or {})
        if len(ours) != len(reference):
            raise NotCovered("they call their patches in another way than when they were traced")
        # Without those writes, the float32 result would pass the host's for imprecise, and so allow any error.
        truth = (lambda: reference) if self._call.call_outs_write else self._truth
        accuracy.require_of_each(ours, reference, truth, self._using.precision.block_limit)

    def result(self, outputs: Outputs, checked: None) -> Any:
        """A step cache that keeps a block's input sees in it what it would see without us."""
        program, inputs = self._program, self._call.leaves.tensors
        returned = {pair[0]: pair[1] for pair in program.returned}
        values = dict(zip(program.outputs, outputs, strict=True))
        handed_over = Tensor.clone if self._is_replayed else in_callers_mode
        results = [
            inputs[returned[at]] if at in returned else handed_over(values[number])
            for at, number in enumerate(program.results)
        ]
        for at, number in program.written:  # Last, so that a failure leaves the inputs for the host's block.
            inputs[at].copy_(values[number])
        if self.binding.graphs:
            self._using.network.backlog.add_block(self._card_ms)
        return self._call.join(program.signature, results, self._numbers())

    def in_pytorch(self) -> Any:
        return self._hosts[0] if self._hosts else self._call.run_host(self.binding.targets)

    def _is_short(self) -> bool:
        """A block that outlasts its Python gains nothing from a graph, which holds memory and must be captured."""
        using = self._using
        if not (using.worth_a_graph and using.can_be_captured):
            return False
        if sum(each.nbytes for each in self.inputs) >= MAX_GRAPH_BYTES:
            return False
        return self._card_ms <= _PYTHON_OVER_LAUNCH * using.engine.launch_ms(self._program.id)

    @functools.cached_property
    def _card_ms(self) -> float:
        """An estimate, from the engine's timings."""
        timed = sum(share * self._using.engine.typical_ms(self._kind, name) for name, share in self._program.timed)
        return timed * self._program.growth(self._call.sizes)

    def _is_pure(self, target: str) -> bool:
        kind, _, name = target.partition(" ")
        if kind != FUNCTION:
            return False
        function = named(name)
        return not any(foreign_origin(each, self._host.package) for each in (function, inspect.unwrap(function)))

    def _numbers(self) -> list[int]:
        return [evaluate(each, self._symbols) for each in self._program.numbers]

    def _compared(self, results: list[Tensor], inputs: Any, samples: Samples) -> list[Tensor]:
        written = [inputs[at] for at, _ in self._program.written]
        return [*results, *written, *(each for place in sorted(samples) for each in samples[place])]

    def _truth(self) -> list[Tensor]:
        def forward(tensors: list[Tensor]) -> list[Tensor]:
            result = self._call.run_replica(self.binding.replica, tensors, self._host.exact_options, samples)
            return self._compared(self._call.split(result)[1].tensors, tensors, samples)

        samples: Samples = {}
        with torch.inference_mode(), self.binding.lease().held(), self.binding.installer()():
            return accuracy.in_float32(forward, [tensor.clone() for tensor in self._before])


def attention(run: Run, block: Any, out: CallOut, tensors: list[Tensor]) -> Tensor:
    """One that has `heads`, by the tactic that `run` has for it."""
    q, k, v = (x.transpose(1, 2).flatten(2) if x.ndim == 4 else x for x in tensors[:3])
    result = run.attention(block, out.heads, q, k, v)
    return result.unflatten(2, (out.heads, -1)).transpose(1, 2) if out.split_result else result


class _ByPart(Lease):
    """It holds nothing, and so allows no graph."""

    def held(self, unchanged: Any = None) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> Weights:
        return {}
