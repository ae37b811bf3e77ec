"""A call of a network whose blocks are traced. Each runs its graph, or runs in PyTorch and has one ordered."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import nn

from ...core.errors import NotCovered, summary
from ...core.lru import keep_recent
from ...core.reasons import Code, Reason
from ...cuda.graphs import is_capturing
from ...graph.block import block_graph
from ...models.traced import TracedFamily
from ...store.manifest import Example, Trace
from ...store.traces import is_full
from ..executor import MAX_VERDICTS, Outcome
from ..network import BoundNetwork, EngineInUse
from ..selection import EngineSelector, Order
from .binding import TracedBinding
from .call import TracedCall
from .chunks import shorter_sizes
from .segment import TracedBlock

STARTED = time.time()
CallFor = Callable[[tuple[str, ...] | None], TracedCall]
"""From the names of the options that count, or None for all, to a block's call."""


class TracedRun:
    def __init__(
        self,
        network: BoundNetwork,
        selector: EngineSelector,
        choose: Callable[[], EngineInUse | Reason],
        outcome: Outcome,
    ) -> None:
        """`choose` is called when the first block is, and after each build that is waited for."""
        self._network, self._selector, self._choose, self._outcome = network, selector, choose, outcome
        self._family = cast(TracedFamily, network.family)
        self.using: EngineInUse | Reason | None = None
        self._missing: Counter[Example] = Counter()

    def enter_block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._family.enter(self._enter, block, *args, **kwargs)

    def finish(self) -> None:
        """Order the traces that were missing."""
        if self._missing:
            reason, order = self._why_missing(), self._order()
            said = self._place(list(self._missing), order) if order else None
            self._outcome.left_out[reason.then(said)] += self._missing.total()

    def _enter(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        network = self._network
        call_for = functools.partial(TracedCall, self._family, network.host, block, args, kwargs)
        try:
            with network.host.own_memory():
                binding = self._bind(block)
                if not (found := self._trace_for(binding, call_for)) and self._wait_for_a_trace(binding, call_for):
                    found = self._trace_for(binding := self._bind(block), call_for)
                if found:
                    return self._run(binding, *found, args)
            if not (call := call_for(None)).leaves.tensors:
                raise NotCovered(Code.NO_TENSOR())
        except NotCovered as error:
            self._outcome.left_out[error.reason] += 1
        else:
            return self._learn(binding, call)
        return self._family.forward(block, *args, **kwargs)

    def _bind(self, block: nn.Module) -> TracedBinding:
        network, using = self._network, self.using or self._choose()
        self.using = using
        if network.executor.out_of_memory or (isinstance(using, Reason) and not self._order()):
            raise NotCovered(using if isinstance(using, Reason) else Code.OUT_OF_MEMORY())
        if is_capturing(network.device):
            raise NotCovered(Code.HOST_CAPTURES())
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            raise NotCovered(Code.AUTOCAST())
        read = using.engine.settings_read if isinstance(using, EngineInUse) else frozenset()
        if isinstance(binding := network.bind_traced(block, self._selector.preferences.precision, read), Reason):
            raise NotCovered(binding)
        return binding

    def _trace_for(self, binding: TracedBinding, call_for: CallFor) -> tuple[TracedCall, Trace] | None:
        """Return the trace whose guards a call meets, or None if there could be one. Else raise NotCovered."""
        if not isinstance(using := self.using, EngineInUse):
            return None
        own, calls = binding.traces_in(using.engine, (using.manifest.name, using.manifest.written)), {}
        unsuited, matching, patched = self._network.unsuited, [], (binding.called_out, binding.patches)
        for trace, signature in (each for each in own if (each[0].example.layers, each[0].example.patches) == patched):
            if (names := trace.example.options) not in calls:
                calls[names] = call_for(names)
            if (call := calls[names]).signature == signature:
                is_suited = trace.graph and not (unsuited and _key(trace, call) in unsuited)
                if is_suited and block_graph(trace.graph).sizes.solve(call.sizes) is not None:
                    return call, trace
                matching.append((trace, call))
        for trace, call in matching:
            unsuited.pop(_key(trace, call), None)
        for trace, call in matching:
            if (reason := Reason.load(trace.reason)) and (
                reason.code is not Code.TOO_LARGE or trace.example.sizes == call.sizes
            ):
                raise NotCovered(reason)
        if any(not trace.block for trace, _ in own):  # The build process has found no such block.
            raise NotCovered(Code.OTHER_SETTINGS())
        patterns = {names: call.example(binding.kind, {}, *patched).pattern for names, call in calls.items()}
        alike = (trace for trace, _ in own if trace.example.pattern == patterns.get(trace.example.options))
        if is_full(alike, (trace for trace, _ in using.engine.traces), STARTED):
            raise NotCovered(Code.TOO_MANY_TRACES())
        return None

    def _wait_for_a_trace(self, binding: TracedBinding, call_for: CallFor) -> bool:
        """Order one before the block runs, if the user waits for it and no patch has to show what it gives."""
        if (order := self._order()) and order.waits and not (binding.reasons or (call := call_for(None)).has_patches):
            self._place([call.example(binding.kind, binding.settings_now())], order)
            return True
        return False

    def _run(self, binding: TracedBinding, call: TracedCall, trace: Trace, args: tuple[Any, ...]) -> Any:
        assert isinstance(self.using, EngineInUse)
        network, kind = self._network, type(binding.root)
        replaced = network.executor.code.current.replaced
        self._selector.note_use(self.using.manifest, trace)
        try:
            segment = TracedBlock(binding, call, trace.kind, block_graph(trace.graph), self.using)
        except (LookupError, AttributeError) as error:
            raise NotCovered(Code.MISSING_NAME(summary(error))) from error
        known = len(replaced.get(kind, ()))
        if segment.is_unchecked and not binding.reasons and (smaller := self._for_a_check(call, trace, args)):
            self._enter(binding.root, *smaller[0], **smaller[1])
        segment.run_host_if_unchecked()
        if found := list(replaced.get(kind, {}).values())[known:]:  # The next block is bound with that in mind.
            self._outcome.left_out[found[0]] += 1
            return segment.in_pytorch()
        result = network.executor.run(segment, self._outcome)
        self._outcome.traces.append((binding, trace))
        if segment.has_other_results:  # Another of its traces may expect those, or else one will be ordered.
            keep_recent(network.unsuited, _key(trace, call), None, MAX_VERDICTS)
        return result

    def _for_a_check(self, call: TracedCall, trace: Trace, args: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """Return a smaller call, if the host's own block would take much memory for this one."""
        if cropped := self._family.crop(args):
            return cropped, {}
        shorter = None if call.has_patches else shorter_sizes(block_graph(trace.graph), call.sizes, call.leaves.numbers)
        return call.shortened(shorter) if shorter else None

    def _learn(self, binding: TracedBinding, call: TracedCall) -> Any:
        settings, result = binding.settings_now(), call.run_host(binding.reasons)
        example, order = call.example(binding.kind, settings, binding.called_out, binding.patches), self._order()
        self._missing[example] += 1
        if order and order.waits:
            self._place([example], order)
        return result

    def _order(self) -> Order | None:
        return self._selector.order_for(self.using.manifest if isinstance(self.using, EngineInUse) else None)

    def _place(self, examples: list[Example], order: Order) -> Reason | None:
        said, built = self._selector.place(order, examples)
        if built:
            self.using = self._choose()
        return said

    def _why_missing(self) -> Reason:
        if isinstance(self.using, Reason):
            return self.using
        return Code.NEW_CALL() if self.using and self.using.engine.traces else Code.ENGINE_OUTDATED()


def _key(trace: Trace, call: TracedCall) -> Hashable:
    return trace.example, call.sizes
