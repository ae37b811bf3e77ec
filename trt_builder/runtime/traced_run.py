"""A call of a network whose blocks are traced. Each runs its program, or runs in PyTorch and has one ordered."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from ..core.errors import NotCovered
from ..core.lru import keep_recent
from ..models.transformer.blockwise import BlockwiseFamily
from ..models.transformer.program import TOO_LARGE, program_from
from ..store.manifest import MAX_TRACES, Example, Trace
from .choice import Chooser, Order
from .executor import MAX_VERDICTS, OUT_OF_MEMORY, Outcome
from .network import BoundNetwork, EngineInUse
from .traced_binding import TracedBinding
from .traced_block import TracedBlock
from .traced_call import TracedCall, code_of

_NEW_CALL = "the engine has not seen them called like this"
_OUTDATED = "the engine needs a rebuild, since ComfyUI or TRT Builder was updated"


class TracedRun:
    def __init__(
        self, network: BoundNetwork, chooser: Chooser, choose: Callable[[], EngineInUse | str], outcome: Outcome
    ) -> None:
        """`choose` is called when the first block is, and after each build that is waited for."""
        self._network, self._chooser, self._choose, self._outcome = network, chooser, choose, outcome
        self._family = cast(BlockwiseFamily, network.family)
        self.using: EngineInUse | str | None = None
        self._missing: Counter[Example] = Counter()

    def enter_block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._family.enter(self._enter, block, *args, **kwargs)

    def finish(self) -> None:
        """Order what was missing."""
        if self._missing:
            reason, order = self._why_missing(), self._order()
            said = self._place(list(self._missing), order) if order else ""
            self._outcome.left_out[f"{reason}. {said}".rstrip(". ")] += self._missing.total()

    def _enter(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            binding, call = self._describe(block, args, kwargs)
            trace = self._trace_for(binding, call)
            order = None if trace else self._order()
            if order and order.waits and not (binding.patched or call.has_callables):
                self._place([call.example(binding.kind, ())], order)
                trace = self._trace_for(binding, call)
        except NotCovered as error:
            self._outcome.left_out[str(error)] += 1
        else:
            return self._run(binding, call, trace) if trace else self._learn(binding, call)
        return self._family.forward(block, *args, **kwargs)

    def _describe(self, block: nn.Module, args: Any, kwargs: Any) -> tuple[TracedBinding, TracedCall]:
        network, using = self._network, self.using or self._choose()
        self.using = using
        if network.executor.out_of_memory or (isinstance(using, str) and not self._order()):
            raise NotCovered(using.rstrip(".") if isinstance(using, str) else OUT_OF_MEMORY)
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            raise NotCovered("a node has turned gradients or autocast on")
        if isinstance(binding := network.bind_traced(block, self._chooser.preferences.precision), str):
            raise NotCovered(binding)
        code = code_of(binding.classes, network.host)
        if code.foreign:
            raise NotCovered(code.foreign)
        words = code.words.difference(network.family.idle_options)
        call = TracedCall(self._family.forward, block, args, kwargs, words, network.host.packages)
        if not call.leaves.tensors:
            raise NotCovered("they are called without a tensor")
        return binding, call

    def _trace_for(self, binding: TracedBinding, call: TracedCall) -> Trace | None:
        """None if there could be one. Raises NotCovered if there cannot."""
        if not isinstance(self.using, EngineInUse):
            return None
        engine, form = self.using.engine, (binding.kind, binding.patched, call.signature)
        traces, unsuited = engine.traces.get(form, ()), self._network.unsuited.get((form, call.sizes), ())
        for trace in traces:
            if trace.program and trace not in unsuited and program_from(trace.program).solve(call.sizes) is not None:
                return trace
        self._network.unsuited.pop((form, call.sizes), None)
        for trace in traces:
            if trace.cause and (trace.cause != TOO_LARGE or trace.example.sizes == call.sizes):
                raise NotCovered(trace.cause)
        if sum(len(some) for (kind, _, _), some in engine.traces.items() if kind == binding.kind) >= MAX_TRACES:
            raise NotCovered(f"the engine has seen them called in {MAX_TRACES} other ways. Delete it to start afresh")
        return None

    def _run(self, binding: TracedBinding, call: TracedCall, trace: Trace) -> Any:
        assert isinstance(self.using, EngineInUse)
        network = self._network
        segment = TracedBlock(binding, call, trace.kind, program_from(trace.program), self.using)
        segment.run_host_if_unchecked()
        result = network.executor.run(segment, self._outcome)
        if segment.has_other_results:  # Another of its traces may expect those, or else one will be ordered.
            key = (binding.kind, binding.patched, call.signature), call.sizes
            keep_recent(network.unsuited, key, (*network.unsuited.get(key, ()), trace), MAX_VERDICTS)
        return result

    def _learn(self, binding: TracedBinding, call: TracedCall) -> Any:
        result = call.run_host(binding.targets)
        example, order = call.example(binding.kind, binding.patched), self._order()
        self._missing[example] += 1
        if order and order.waits:
            self._place([example], order)
        return result

    def _order(self) -> Order | None:
        return self._chooser.order_for(self.using.manifest if isinstance(self.using, EngineInUse) else None)

    def _place(self, examples: list[Example], order: Order) -> str:
        said, built = self._chooser.place(order, examples)
        if built:
            self.using = self._choose()
        return said

    def _why_missing(self) -> str:
        if isinstance(self.using, EngineInUse):
            return _OUTDATED if self.using.engine.is_outdated else _NEW_CALL
        return str(self.using).rstrip(".")
