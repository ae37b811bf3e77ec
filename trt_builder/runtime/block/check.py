"""Comparing a traced block's run with that of the host's own code, on the same real arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.errors import NotCovered
from ...core.precisions import PRECISIONS
from ...core.reasons import Code
from ...graph.block import BlockGraph
from ...graph.call_outs import FUNCTION
from ...models import accuracy
from ..network import EngineInUse
from .binding import TracedBinding
from .call import ATTENDED, Place, Samples, TracedCall

Aliases = dict[int, int]
"""Each result that is one of the block's inputs, with that input."""


class BlockCheck:
    """The check of one call. Making it runs the host's block, which is the result if the check fails."""

    def __init__(
        self,
        binding: TracedBinding,
        call: TracedCall,
        graph: BlockGraph,
        foreign: Sequence[str],
        using: EngineInUse,
        records: bool,
    ) -> None:
        """With `records`, the guards learn which functions the host's block calls."""
        self._binding, self._call, self._graph, self._using = binding, call, graph, using
        called_as, own = using.network.host.called_as, (x for x in graph.targets if x not in foreign)
        self._attentions = {f"{FUNCTION} {called_as.get(name, name)}" for name in (x.partition(" ")[2] for x in own)}
        self.inputs = [tensor.clone() for tensor in call.leaves.tensors]
        """As they were before the host's block wrote into any."""
        self.samples: Samples = {}
        """Of what our run hands to its call-outs."""
        self._theirs: Samples = {}
        run = functools.partial(call.run_host, foreign, self._theirs, self._attentions)
        self.result = using.network.executor.code.current.record(run, binding.root) if records else run()

    def reference(self, numbers: list[int]) -> list[Tensor]:
        signature, leaves = self._call.split(self.result)
        if signature != self._graph.signature or leaves.numbers != numbers:
            raise NotCovered(Code.OTHER_RESULT())
        return leaves.tensors

    def require(self, outputs: Sequence[Tensor], results: list[Tensor], lossy_attention: bool) -> Aliases:
        """Raise unless `outputs` are near the host's `results`. Returns the aliases that the trace does not have."""
        graph, given, places = self._graph, self._call.leaves.tensors, self._places()
        written = {at: outputs[number] for at, number in graph.written}
        ours = self._compared([outputs[number] for number in graph.results], written, self.samples, places)
        theirs = self._compared(results, given, self._theirs, places)
        if len(ours) != len(theirs):
            raise NotCovered(Code.OTHER_RESULT())
        # Without those writes, the float32 result would pass the host's for imprecise, and so allow any error.
        truth = (lambda: theirs) if self._call.call_outs_write else lambda: self._truth(places)
        accuracy.require_of_each(
            ours, theirs, truth, self._limits(theirs, len(results) + len(written), lossy_attention)
        )
        aliases = {at: which for at, each in enumerate(results) for which, own in enumerate(given) if each is own}
        return {at: which for at, which in aliases.items() if which not in written}

    def _places(self) -> list[Place]:
        """Return the samples to compare. The host's own path may attend by other calls than the traced one does."""
        both = self.samples, self._theirs
        ours, theirs = ([list(map(len, x[place])) for place in sorted(x) if place[0] == ATTENDED] for x in both)
        return sorted(place for place in {*self.samples, *self._theirs} if place[0] != ATTENDED or ours == theirs)

    def _compared(self, results: list[Tensor], inputs: Any, samples: Samples, places: list[Place]) -> list[Tensor]:
        written = [inputs[at] for at, _ in self._graph.written]
        return [*results, *written, *(each for place in places for each in samples.get(place, ()))]

    def _limits(self, theirs: list[Tensor], results: int, lossy_attention: bool) -> list[float]:
        """Return each value's limit. Where the host multiplies or attends in 8 bits, that precision's limit applies."""
        whole = self._using.precision.block_limit
        lossy = self._binding.precisions | ({"int8"} if lossy_attention else set())
        added = max([whole, *(PRECISIONS[name].block_limit for name in lossy & PRECISIONS.keys())])
        limits = [min(whole, accuracy.limit_for_added(each, self.inputs, added)) for each in theirs[:results]]
        return limits + [added] * (len(theirs) - results)

    def _truth(self, places: list[Place]) -> list[Tensor]:
        def forward(tensors: list[Tensor]) -> list[Tensor]:
            options = self._using.network.host.exact_options
            result = self._call.run_replica(binding.replica, tensors, options, samples, self._attentions)
            return self._compared(self._call.split(result)[1].tensors, tensors, samples, places)

        binding, samples = self._binding, dict[Place, list[Tensor]]()
        with torch.inference_mode(), binding.lease().held(), binding.installer()():
            return accuracy.in_float32(forward, [tensor.clone() for tensor in self.inputs])
