"""A call of a network whose blocks are traced. Each runs its program, or runs in PyTorch and has one ordered."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import nn

from ...core.errors import NotCovered, summary
from ...core.lru import keep_recent
from ...cuda.graphs import is_capturing
from ...graph.block import TOO_LARGE, program_from
from ...models.traced import TracedFamily
from ...store.manifest import Example, Trace, is_full
from ..executor import MAX_VERDICTS, OUT_OF_MEMORY, Outcome
from ..network import BoundNetwork, EngineInUse
from ..selection import EngineSelector, Order
from .binding import TracedBinding
from .call import TracedCall
from .segment import TracedBlock

_NEW_CALL = "the engine has not seen them called like this"
_OUTDATED = "the engine needs a rebuild, since ComfyUI or TRT Builder was updated"
_FULL = "the engine has seen them called in too many other ways. Delete it to start afresh"
_CAPTURED = "the host replays them as a CUDA graph of its own"

CallFor = Callable[[tuple[str, ...] | None], TracedCall]
"""From the names of the options that count, or None for all, to a block's call."""


class TracedRun:
    def __init__(
        self, network: BoundNetwork, selector: EngineSelector, choose: Callable[[], EngineInUse | str], outcome: Outcome
    ) -> None:
        """`choose` is called when the first block is, and after each build that is waited for."""
        self._network, self._chooser, self._choose, self._outcome = network, selector, choose, outcome
        self._family = cast(TracedFamily, network.family)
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
        network = self._network
        call_for = functools.partial(TracedCall, self._family, block, args, kwargs, packages=network.host.packages)
        try:
            with network.host.own_memory():
                binding = self._bind(block)
                if found := self._trace_for(binding, call_for) or self._wait_for_a_trace(binding, call_for):
                    return self._run(binding, *found)
            if not (call := call_for(None)).leaves.tensors:
                raise NotCovered("they are called without a tensor")
        except NotCovered as error:
            self._outcome.left_out[str(error)] += 1
        else:
            return self._learn(binding, call)
        return self._family.forward(block, *args, **kwargs)

    def _bind(self, block: nn.Module) -> TracedBinding:
        network, using = self._network, self.using or self._choose()
        self.using = using
        if network.executor.out_of_memory or (isinstance(using, str) and not self._order()):
            raise NotCovered(using.rstrip(".") if isinstance(using, str) else OUT_OF_MEMORY)
        if is_capturing(network.device):
            raise NotCovered(_CAPTURED)
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            raise NotCovered("a node has turned gradients or autocast on")
        if isinstance(binding := network.bind_traced(block, self._chooser.preferences.precision), str):
            raise NotCovered(binding)
        return binding

    def _trace_for(self, binding: TracedBinding, call_for: CallFor) -> tuple[TracedCall, Trace] | None:
        """Return None if there could be one. Raises NotCovered if there cannot."""
        if not isinstance(using := self.using, EngineInUse):
            return None
        own, calls = binding.traces_in(using.engine, (using.manifest.name, using.manifest.written)), {}
        unsuited, matching = self._network.unsuited, []
        for trace, signature in (each for each in own if each[0].example.layers == binding.patched):
            if (names := trace.example.options) not in calls:
                calls[names] = call_for(names)
            if (call := calls[names]).signature == signature:
                program = program_from(trace.program) if trace.program else None
                is_suited = not (unsuited and _key(trace, call) in unsuited)
                if is_suited and program and program.solve(call.sizes) is not None:
                    return call, trace
                matching.append((trace, call))
        for trace, call in matching:
            unsuited.pop(_key(trace, call), None)
        for trace, call in matching:
            if trace.cause and (trace.cause != TOO_LARGE or trace.example.sizes == call.sizes):
                raise NotCovered(trace.cause)
        if cause := next((trace.cause for trace, _ in own if not trace.block), None):  # It has no such block.
            raise NotCovered(cause)
        if is_full(own, using.engine.traces):
            raise NotCovered(_FULL)
        return None

    def _wait_for_a_trace(self, binding: TracedBinding, call_for: CallFor) -> tuple[TracedCall, Trace] | None:
        """Order one before the block runs, if the user waits for it and no patch has to show what it gives."""
        if (order := self._order()) and order.waits and not (binding.patched or (call := call_for(None)).has_patches):
            self._place([call.example(binding.kind, (), binding.settings)], order)
            return self._trace_for(binding, call_for)
        return None

    def _run(self, binding: TracedBinding, call: TracedCall, trace: Trace) -> Any:
        assert isinstance(self.using, EngineInUse)
        network, kind = self._network, type(binding.root)
        replaced = network.executor.code.current.replaced
        try:
            segment = TracedBlock(binding, call, trace.kind, program_from(trace.program), self.using)
        except (LookupError, AttributeError) as error:
            raise NotCovered(f"the engine names something that they do not have ({summary(error)})") from error
        known = len(replaced.get(kind, ()))
        segment.run_host_if_unchecked()
        if found := list(replaced.get(kind, {}).values())[known:]:  # The next block is bound with that in mind.
            self._outcome.left_out[found[0]] += 1
            return segment.in_pytorch()
        result = network.executor.run(segment, self._outcome)
        if segment.has_other_results:  # Another of its traces may expect those, or else one will be ordered.
            keep_recent(network.unsuited, _key(trace, call), None, MAX_VERDICTS)
        return result

    def _learn(self, binding: TracedBinding, call: TracedCall) -> Any:
        result = call.run_host(binding.targets)
        example, order = call.example(binding.kind, binding.patched, binding.settings), self._order()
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


def _key(trace: Trace, call: TracedCall) -> Hashable:
    return trace.example, call.sizes
