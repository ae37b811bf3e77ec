"""Running each part of each block in the way that the engine chose for it."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import fused
from ..backends.attention import attention_tactics
from ..backends.plan import Kernel, shapes_of
from ..core.host import Host
from ..cuda.torch_api import autocast_dtype, without_autocast
from ..models.family import Family
from ..models.parts import Part, Run, Tensors
from ..store.manifest import ATTENTION, FP8, PYTORCH, Choice, Shapes
from ..weights.layout import is_aligned
from .engine import Engine
from .interception import attached
from .invariants import StepInvariantCache, TimeProjection


@dataclass
class Tally:
    """What one network call did, by way."""

    runs: Counter[str] = field(default_factory=Counter)
    ms: dict[str, float] = field(default_factory=dict)
    """By the timings in the manifest."""

    def add(self, other: "Tally") -> None:
        self.runs.update(other.runs)
        for tactic, ms in other.ms.items():
            self.ms[tactic] = self.ms.get(tactic, 0.0) + ms


class Dispatch(Run):
    """Owns the kernels that it has used, so a CUDA graph that captured its work must keep it alive."""

    def __init__(
        self,
        engine: Engine,
        family: Family,
        kinds: dict[nn.Module, str],
        host: Host,
        fp8_copies: dict[Any, Tensor] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is what the blocks compute in, if their weights do not tell."""
        self._dtype = dtype
        self._fp8_copies = {} if fp8_copies is None else fp8_copies
        self._engine, self.family, self.kinds, self.host = engine, family, kinds, host
        self.can_be_captured = engine.can_be_captured
        self._attention = attention_tactics(host)
        self._kernels: dict[tuple[str, Shapes], Kernel] = {}
        rules = {block: family.rule(block) for block in kinds}
        self._project_time = TimeProjection([rule.time_layer(b) for b, rule in rules.items() if rule.time_layer])
        self._invariants = StepInvariantCache(None)
        self._time: tuple[Tensor, dict[Any, Tensor]] | None = None
        self._rehearsed: dict[Hashable, Shapes] | None = None
        self.tally = Tally()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For the run before a capture, whose result is not used. What was done once at some shapes is skipped."""
        self._rehearsed = {}
        try:
            yield
        finally:
            self._rehearsed = None

    def run(self, forward: Callable[[], Any], invariants: StepInvariantCache, halves_equal: bool = False) -> Any:
        """Call the host's `forward` with our blocks attached."""
        self._invariants, self.tally, self.halves_equal = invariants, Tally(), halves_equal
        try:
            with attached(self, self.family, self.kinds):
                return forward()
        finally:
            self._invariants, self._time = StepInvariantCache(None), None

    def alone(self, function: Callable[..., Tensors], block: nn.Module, *inputs: Tensor) -> Tensors:
        """Run one piece, and keep nothing for the next."""
        self._invariants, self.tally = StepInvariantCache(None), Tally()
        return function(self, block, *inputs)

    def piece(self, function: Callable[..., Tensors], block: nn.Module, *inputs: Tensor) -> Tensors:
        return outside_autocast(functools.partial(function, self, block), self.host, inputs)

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        if share := self._share_of_batch(part, block, inputs):
            slices = [part.slice(inputs, start, share) for start in range(0, len(inputs[0]), share)]
            return tuple(map(torch.cat, zip(*(self.part(part, block, *some) for some in slices), strict=True)))
        choice = self._use(block, part.name, inputs)
        if self._rehearsed is None or (choice and choice.tactic == FP8):  # Each block needs its own FP8 copies.
            return self._compute(choice, part, block, inputs)
        key = self.kinds[block], part.name, shapes_of(inputs)
        if key in self._rehearsed:
            return tuple(map(inputs[0].new_empty, self._rehearsed[key]))
        outputs = self._compute(choice, part, block, inputs)
        self._rehearsed[key] = shapes_of(outputs)
        return outputs

    def _compute(self, choice: Choice | None, part: Part, block: nn.Module, inputs: Tensors) -> Tensors:
        if choice is None or not _is_compiled(choice, inputs):
            return part.function(block, *inputs)
        if len({len(tensor) for tensor in inputs[: part.batched]}) > 1:
            raise RuntimeError(f"the inputs of {choice.block} differ in their batch")
        weight = next(block.parameters())
        dtypes = part.dtypes_of(len(inputs), self._dtype or weight.dtype)
        if [tensor.dtype for tensor in inputs] != dtypes or any(tensor.device != weight.device for tensor in inputs):
            raise RuntimeError(f"the inputs of {choice.block} differ from its weights in dtype or device")
        inputs = tuple(map(_bindable, inputs))
        if choice.plan is None:
            assert part.fused is not None
            return part.fused(
                fused.toolkit(choice.tactic, self._fp8_copies, self._invariants.from_weights), block, *inputs
            )
        operands = part.operands(block, inputs)
        key = choice.plan.key, shapes_of(inputs)
        if key not in self._kernels:
            self._kernels[key] = self._engine.plan(choice.tactic, choice.plan).kernel(shapes_of(operands))
        return tuple(self._kernels[key](operands))

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        choice = self._engine.choice(self.kinds[block], part.name, shapes_of(inputs))
        return choice is not None and choice.plan is not None

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        choice = self._use(block, ATTENTION, (q, k, v))
        if self._rehearsed is not None:
            if (key := (self.kinds[block], ATTENTION, shapes_of((q, k, v)))) in self._rehearsed:
                return q
            self._rehearsed[key] = ()
        # The host may have been started with another attention than the one that was tuned.
        tactic = choice.tactic if choice and choice.tactic in self._attention else PYTORCH
        return self._attention[tactic](q, k, v, heads)

    def from_prompt(self, layer: nn.Module, prompt: Tensor) -> Tensor:
        return (
            self._invariants.get(layer, lambda: layer(prompt)) if prompt is self._invariants.prompt else layer(prompt)
        )

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        if self._invariants.prompt is None:
            return super().from_time(layer, embedding)
        if self._time is None or self._time[0] is not embedding:
            self._time = embedding, self._project_time(embedding, self._invariants)
        return self._time[1][layer]

    def _share_of_batch(self, part: Part, block: nn.Module, inputs: Sequence[Tensor]) -> int | None:
        """For a batch that is larger than the engine's, how much of it to run at a time."""
        for share in range(len(inputs[0]), 0, -1) if part.batched != 0 else ():
            some = inputs if share == len(inputs[0]) else part.slice(inputs, 0, share)
            if choice := self._engine.choice(self.kinds[block], part.name, shapes_of(some)):
                if some is inputs:
                    return None
                if _is_compiled(choice, some):
                    return share
        return None

    def _use(self, block: nn.Module, part: str, inputs: Sequence[Tensor]) -> Choice | None:
        kind = self.kinds[block]
        choice = self._engine.choice(kind, part, shapes_of(inputs))
        tactic = choice.tactic if choice and _is_compiled(choice, inputs) else PYTORCH
        ms = choice.timings.get(choice.tactic, 0.0) if choice else self._engine.typical_ms(kind, part)
        self.tally.runs[tactic] += 1
        self.tally.ms[tactic] = self.tally.ms.get(tactic, 0.0) + ms
        return choice


def outside_autocast(piece: Callable[..., Tensors], host: Host, inputs: Tensors) -> Tensors:
    """Under autocast a host may hand over wider tensors, which its first layer would narrow."""
    if not host.autocast or (dtype := autocast_dtype(inputs[0].device.type)) is None:
        return piece(*inputs)
    with without_autocast(inputs[0].device.type):
        return piece(*(tensor.to(dtype) for tensor in inputs))


def _is_compiled(choice: Choice, inputs: Sequence[Tensor]) -> bool:
    return choice.plan is not None or (choice.tactic in fused.TACTICS and fused.fits(inputs))


def _bindable(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
