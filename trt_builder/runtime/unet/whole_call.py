"""A whole call of a UNet as one segment."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core.errors import EngineError
from ...core.reasons import Code, Reason
from ...core.tree_spec import tensors_in
from ...cuda.graphed import BufferPool, GraphedCallable
from ...cuda.graphs import Later, capture, fill, give_back_memory
from ...cuda.torch_api import tree_map_only, with_tensors
from ...models import accuracy
from ..binding import Binding
from ..executor import Function, Outputs, Segment
from ..guards.fingerprint import Fingerprint
from ..network import EngineInUse
from .by_block import attached
from .call import UNetCall
from .dispatch import UNetDispatch
from .invariants import StepInvariantCache, refresh
from .network import BoundUNet


class NetworkSegment(Segment):
    reference_first = True

    def __init__(self, binding: Binding, call: UNetCall, using: EngineInUse, in_image: bool) -> None:
        super().__init__(
            binding, binding.lease(), tensors_in(call.inputs), (using.id, call.key, call.guided), call.weights
        )
        self._call, self._using, self._in_image = call, using, in_image
        self._network = cast(BoundUNet, using.network)
        self.refusals, self.refusal_key = using.network.refusals, using.refusal_key
        if isinstance(call.weights, Fingerprint):
            self.checks, self.check_key = using.network.lasting_checks, (self.check_key, *binding.kinds.values())

    def set_aside(self, cause: Reason | str) -> Reason:
        return Code.ENGINE_SET_ASIDE(self._using.manifest.name, cause)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        call, family, install = self._call, self._network.family, self.lease.installer()
        kinds = {block: kind for block, kind in self.binding.kinds.items() if kind in self._using.engine.kinds}
        self.dispatch = dispatch = UNetDispatch.on(self._using, kinds)
        arguments, forward = with_tensors(call.inputs, inputs), call.forward
        assert forward is not None
        halves_equal, invariants = graphed and self._shares_halves(), StepInvariantCache()
        if graphed:
            rules = {block: family.rule(block) for block in kinds}
            time_layers = [rule.time_layer(block) for block, rule in rules.items() if rule.time_layer]
            dispatch.invariants = invariants = StepInvariantCache(arguments.get("prompt"), time_layers)
        self._recipe = invariants, install, arguments.get("prompt"), halves_equal

        def run(*given: Tensor) -> Outputs:
            dispatch.halves_equal = halves_equal
            try:
                with install(), attached(dispatch, family, kinds):
                    return tensors_in(forward(with_tensors(arguments, given)))
            finally:
                invariants.end_step()

        return run

    def wants_a_graph(self) -> bool:
        return self._using.can_be_captured

    def input_buffers(self, pool: BufferPool) -> Sequence[Tensor]:
        """Return buffers of its own, because the prompt stays in one of them from step to step."""
        return [torch.empty_like(tensor) for tensor in self.inputs]

    def capture(self, function: Function, inputs: Sequence[Tensor], outputs: Outputs, pool: BufferPool) -> "Replay":
        give_back_memory(self._call.device)  # The graphs' pool cannot reuse what the warm-up left cached.
        return Replay(GraphedCallable(function, inputs, outputs, BufferPool()), *self._recipe)

    def replay(self, graph: "Replay") -> Outputs | None:
        if (outputs := graph(self._call, self.inputs)) is None:
            self._network.unequal_halves.add(self._call.key)
        return outputs

    def reference(self) -> Any:
        return self._call.in_pytorch()

    def check(self, outputs: Outputs, reference: Any) -> Any:
        call, limit = self._call, self._using.precision.call_limit
        exact = call.exact or call.forward
        assert exact is not None
        truth = functools.partial(accuracy.in_float32, exact, call.inputs)
        accuracy.require_of_each(outputs, tensors_in(reference), lambda: tensors_in(truth()), limit)
        return tree_map_only(Tensor, lambda tensor: torch.empty(0), reference)

    def result(self, outputs: Outputs, checked: Any) -> Any:
        if not self._in_image and not torch.stack([output.isfinite().all() for output in outputs]).all():
            raise EngineError("It gave values that are not finite.")
        if isinstance(checked, Tensor):
            return outputs[0].clone(memory_format=torch.contiguous_format)
        return with_tensors(checked, [output.clone() for output in outputs])

    def in_pytorch(self) -> Any:
        return self._call.original()

    def _shares_halves(self) -> bool:
        call, using = self._call, self._using
        possible = call.guided and using.manifest.shares_halves and using.manifest.spec.is_exact(call.shape)
        unequal = self._network.unknown_blocks(self.binding, using) or call.key in self._network.unequal_halves
        return possible and not unequal and not call.halves_differ()


class Replay:
    """A captured call: two graphs fill what is kept from the weights and from the prompt, and one runs a step."""

    def __init__(
        self,
        step: GraphedCallable,
        invariants: StepInvariantCache,
        install: Callable[[], Any],
        prompt: Tensor | None,
        halves_equal: bool,
    ) -> None:
        def filling(values: Any) -> None:
            with install():
                refresh(values)

        self._step, self._prompt, self._halves_equal = step, prompt, halves_equal
        self._refresh_weights, self._refresh = (
            capture(functools.partial(filling, values), step.inputs[0].device) if values else lambda: None
            for values in (invariants.of_weights, invariants.of_prompt)
        )
        self._frozen: Hashable = None
        self._filled_for: Hashable = None
        self._mistrusted: Hashable = None

    def __call__(self, call: UNetCall, inputs: Sequence[Tensor]) -> Outputs | None:
        """Replay a step. Returns None if the halves were wrongly held equal."""
        probably_same = call.prompt is not None and call.prompt == self._filled_for and call.prompt != self._mistrusted
        doubts = [(call.inputs["prompt"] != self._prompt).any()] if probably_same else []
        doubts += [call.halves_differ()] if self._halves_equal else []
        wrong = Later(functools.reduce(torch.logical_or, doubts)) if doubts else None
        fill(self._step.inputs, inputs)
        if call.frozen is None or call.frozen != self._frozen:
            self._refresh_weights()
        if not probably_same:
            self._refresh()
        self._frozen, self._filled_for = call.frozen, call.prompt
        # The step is queued before the comparisons are read, so that the card never waits for Python.
        self._step.replay()
        if wrong is not None and wrong.value():
            if self._halves_equal and doubts[-1]:
                return None
            self._mistrusted = call.prompt
            self._refresh()
            self._step.replay()
        return self._step.outputs
