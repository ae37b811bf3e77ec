"""A whole call of a traced network as one segment. That spares each block its guards and its lease."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...cuda.graphed import BufferPool
from ...cuda.graphs import give_back_memory
from ...graph.block import block_graph
from ...models import accuracy
from ...models.traced import TracedFamily
from ...store.manifest import Trace
from ..binding import Binding
from ..call import Call
from ..dispatch import Dispatch
from ..executor import Function, Outputs, Segment
from ..network import EngineInUse
from .binding import TracedBinding
from .call import TracedCall

Blocks = dict[nn.Module, tuple[TracedBinding, Trace]]
"""What each block ran on, in a call that went block by block and so has checked them all."""
_CORNER = 16


def pure_blocks(ran: Sequence[tuple[TracedBinding, Trace]]) -> Blocks | None:
    """Return a call's blocks if each ran once, on plans alone, and did nothing but give new tensors."""
    blocks = {binding.root: (binding, trace) for binding, trace in ran}
    graphs = [block_graph(trace.graph) for _, trace in ran]
    does_more = any(graph.calls or graph.written or graph.returned or graph.numbers for graph in graphs)
    return None if does_more or len(blocks) < len(ran) else blocks


class WholeTracedCall(Segment):
    reference_first = True

    def __init__(self, binding: Binding, blocks: Blocks, call: Call, using: EngineInUse) -> None:
        assert call.pure is not None
        self._pure, self._blocks, self._call, self._using, x = call.pure, blocks, call, using, call.pure.input
        super().__init__(binding, binding.lease(), [x], (using.id, x.shape), call.weights)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        network, blocks, forward = self._using.network, self._blocks, self._pure.forward
        family, install, weights = cast(TracedFamily, network.family), self.lease.installer(), self.lease.weights()
        kinds = {binding.replica: trace.kind for binding, trace in blocks.values()}
        self.dispatch = dispatch = Dispatch(self._using.engine, kinds, getattr(torch, network.dtype))

        def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            def part(part: Any, given: list[Tensor]) -> Outputs:
                return dispatch.part(part, binding.replica, *given)

            binding, trace = blocks[block]
            call = TracedCall(family, network.host, block, args, kwargs, trace.example.options)
            graph, tensors = block_graph(trace.graph), call.leaves.tensors
            with binding.installer(weights)():
                outputs, _ = graph.run([tensors[at] for at in graph.inputs], call.sizes, part, cast(Any, None))
            return call.join(graph.signature, [outputs[at] for at in graph.results], [])

        def run(x: Tensor) -> Outputs:
            with install(), network.intercepted(functools.partial(family.enter, run_block)):
                return [forward(x)]

        return run

    def wants_a_graph(self) -> bool:
        return self._pure.is_worth_a_graph and self._using.can_be_captured

    def capture(self, function: Function, inputs: Sequence[Tensor], outputs: Outputs, pool: BufferPool) -> Any:
        give_back_memory(self._call.device)  # The graphs' pool cannot reuse what the warm-up left cached.
        return super().capture(function, inputs, outputs, pool)

    def reference(self) -> None:
        """Run the host's code on a corner, so that the guards learn which functions it calls."""
        self._pure.forward(self.inputs[0][..., :_CORNER, :_CORNER])

    def check(self, outputs: Outputs, reference: None) -> None:
        """Compare a replay with the same work outside a graph."""
        if not self.wants_a_graph():
            return
        with torch.inference_mode(), self.lease.held():
            (expected,) = self.function(self.inputs, graphed=False)(*self.inputs)
        accuracy.require(accuracy.Verdict(accuracy.relative_error(outputs[0], expected), accuracy.LATENT_LIMIT))

    def result(self, outputs: Outputs, checked: None) -> Tensor:
        return outputs[0].clone()

    def in_pytorch(self) -> Any:
        return self._call.original()
