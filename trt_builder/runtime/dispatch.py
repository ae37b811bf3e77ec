"""Running each part of each block by the tactic that the engine chose for it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import triton
from ..backends.registry import TACTICS, tactic_named
from ..backends.tactic import Kernel, shapes_of
from ..cuda.torch_api import autocast_dtype, without_autocast
from ..models.parts import Part, Piece, Run, Tensors
from ..store.manifest import ATTENTION, PYTORCH, Choice
from ..weights.layout import is_aligned
from .engine import Engine
from .unet.invariants import StepInvariantCache

MEASURED_FASTER, NOT_TUNED = "that is faster on this card", "no plan is built yet"


@dataclass
class Tally:
    """What ran, by tactic."""

    runs: Counter[str] = field(default_factory=Counter)
    ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By the timings in the manifest."""
    in_pytorch: set[tuple[str, str]] = field(default_factory=set)
    """Work within the blocks that ran on no plan: why, as the end of a sentence, and what."""

    @property
    def plan_runs(self) -> int:
        return self.runs.total() - self.runs[PYTORCH]

    def add(self, other: "Tally") -> None:
        self.in_pytorch |= other.in_pytorch
        self.runs.update(other.runs)
        for tactic, ms in other.ms.items():
            self.ms[tactic] += ms


@dataclass(eq=False)
class Dispatch(Run):
    """Serves one segment. It holds the kernels that it has used, so a CUDA graph of its work must keep it alive."""

    engine: Engine
    kinds: dict[nn.Module, str]
    dtype: torch.dtype
    """What the blocks compute in."""
    hosts_attention: Callable[..., Tensor] | None = None
    autocast: bool = False
    copies: dict[Any, Tensor] = field(default_factory=dict)
    """Of weights, for tactics at another precision."""
    invariants: StepInvariantCache = field(default_factory=StepInvariantCache)
    warmed_up: dict[Hashable, Tensors] | None = None
    """While this is set, results are not used, and what has run once at some shapes is skipped."""
    tally: Tally = field(default_factory=Tally)
    _kernels: set[Kernel] = field(default_factory=set)

    def piece(self, function: Piece, block: nn.Module, *inputs: Tensor, layers: tuple[str, ...] = ()) -> Tensors:
        return outside_autocast(functools.partial(function, self, block), self.autocast, inputs)

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        if share := self._share_of_batch(part, block, inputs):
            slices = [part.slice(inputs, start, share) for start in range(0, len(inputs[0]), share)]
            return tuple(map(torch.cat, zip(*(self.part(part, block, *some) for some in slices), strict=True)))
        choice = self._use(block, part.name, inputs)
        if choice and tactic_named(choice.tactic).keeps_copies:  # Each block needs its own.
            return self._compute(choice, part, block, inputs)
        return self._once(block, part.name, inputs, lambda: self._compute(choice, part, block, inputs))

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        choice = self.engine.choice(self.kinds[block], part.name, shapes_of(inputs))
        return choice is not None and choice.plan is not None and self.hosts_attention is None

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        choice = self._use(block, ATTENTION, (q, k, v), self.hosts_attention is None)
        if self.hosts_attention:
            attend = functools.partial(self.hosts_attention, block, heads, q, k, v, **hints)
        else:
            attend = functools.partial(TACTICS[choice.tactic if choice else PYTORCH].attend, q, k, v, heads)  # type: ignore[arg-type]
        return self._once(block, ATTENTION, (q, k, v), lambda: (attend(),))[0]

    def from_prompt(self, layer: nn.Module, prompt: Tensor) -> Tensor:
        return self.invariants.from_prompt(layer, prompt)

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        return self.invariants.from_time(layer, embedding)

    def _once(self, block: nn.Module, part: str, inputs: Tensors, compute: Callable[[], Tensors]) -> Tensors:
        if self.warmed_up is None:
            return compute()
        key = self.kinds[block], part, shapes_of(inputs)
        if key in self.warmed_up:
            likes, new = self.warmed_up[key], inputs[0].new_empty_strided  # On meta tensors, empty_like is slow Python.
            return tuple(new(like.shape, like.stride(), dtype=like.dtype) for like in likes)
        outputs = compute()
        self.warmed_up[key] = tuple(torch.empty_like(output, device="meta") for output in outputs)
        return outputs

    def _compute(self, choice: Choice | None, part: Part, block: nn.Module, inputs: Tensors) -> Tensors:
        if choice is None:
            return part.function(block, *inputs)
        if len({len(tensor) for tensor in inputs[: part.batched]}) > 1:
            raise RuntimeError(f"the inputs of {choice.block} differ in their batch")
        device, dtypes = inputs[0].device, part.dtypes_of(len(inputs), self.dtype)
        operands = part.operands(block, inputs) if choice.plan else [*inputs, *list(part.weights(block).values())[:1]]
        if [tensor.dtype for tensor in inputs] != dtypes or any(tensor.device != device for tensor in operands):
            raise RuntimeError(f"the inputs of {choice.block} differ from its weights in dtype or device")
        operands[: len(inputs)] = inputs = tuple(map(_contiguous, inputs))
        if choice.plan:
            self._kernels.add(kernel := self.engine.kernel(choice.tactic, choice.plan, shapes_of(operands)))
            return tuple(kernel(operands))
        toolkit = TACTICS[choice.tactic].toolkit
        assert part.fused is not None and toolkit is not None
        return part.fused(toolkit(self.copies, self.invariants.from_weights), block, *inputs)

    def _share_of_batch(self, part: Part, block: nn.Module, inputs: Sequence[Tensor]) -> int | None:
        """For a batch that is larger than the engine's, how much of it to run at a time."""
        for share in range(len(inputs[0]), 0, -1) if part.batched != 0 else ():
            some = inputs if share == len(inputs[0]) else part.slice(inputs, 0, share)
            if choice := self.engine.choice(self.kinds[block], part.name, shapes_of(some)):
                if some is inputs:
                    return None
                if _is_compiled(choice, some):
                    return share
        return None

    def _use(self, block: nn.Module, part: str, inputs: Sequence[Tensor], allowed: bool = True) -> Choice | None:
        """Count a run, and give its choice unless that is plain PyTorch."""
        kind = self.kinds[block]
        choice = self.engine.choice(kind, part, shapes_of(inputs))
        tactic = choice.tactic if choice and allowed and _is_compiled(choice, inputs) else PYTORCH
        used = choice if tactic != PYTORCH or (allowed and part == ATTENTION) else None
        self.tally.runs[tactic] += 1
        ms = choice.timings.get(choice.tactic, 0) if choice else self.engine.typical_ms(kind, part)
        self.tally.ms[used.tactic if used else PYTORCH] += ms
        if tactic == PYTORCH and part != ATTENTION:
            self.tally.in_pytorch.add((why_in_pytorch(choice), part.partition(" ")[0]))
        return used


def outside_autocast(piece: Callable[..., Tensors], autocast: bool, inputs: Tensors) -> Tensors:
    """Under autocast a host may hand over wider tensors, which its first layer would narrow."""
    if not autocast or (dtype := autocast_dtype(inputs[0].device.type)) is None:
        return piece(*inputs)
    with without_autocast(inputs[0].device.type):
        return piece(*(tensor.to(dtype) for tensor in inputs))


def why_in_pytorch(choice: Choice | None) -> str:
    if choice is None or choice.tactic != PYTORCH:
        return "no plan takes these sizes"
    if len(choice.timings) > 1:
        return MEASURED_FASTER
    return next((cause.rstrip(".") for cause in choice.rejected.values()), NOT_TUNED)


def _is_compiled(choice: Choice, inputs: Sequence[Tensor]) -> bool:
    tactic = TACTICS.get(choice.tactic)
    return choice.plan is not None or bool(tactic and tactic.toolkit and triton.fits(inputs))


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
