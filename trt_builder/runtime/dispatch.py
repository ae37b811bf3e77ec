"""Running each part of each block by the tactic that the engine chose for it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import triton
from ..backends.attention.sdpa import for_changing_lengths
from ..backends.registry import TACTICS, tactic_named
from ..backends.tactic import Kernel, shapes_of
from ..core.reasons import Code, Reason
from ..graph.part import Part, Tensors
from ..store.manifest import ATTENTION, PYTORCH, Choice, title_of
from ..weights.layout import is_aligned
from .engine import Engine


@dataclass
class Tally:
    """What ran, by tactic."""

    runs: Counter[str] = field(default_factory=Counter)
    ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By the timings in the manifest."""
    in_pytorch: set[tuple[Reason, str]] = field(default_factory=set)
    """Work within the blocks that ran on no plan: why, and what."""
    remarks: set[Reason] = field(default_factory=set)

    @property
    def plan_runs(self) -> int:
        return self.runs.total() - self.runs[PYTORCH]

    def add(self, other: "Tally") -> None:
        self.in_pytorch |= other.in_pytorch
        self.remarks |= other.remarks
        self.runs.update(other.runs)
        for tactic, ms in other.ms.items():
            self.ms[tactic] += ms


@dataclass(eq=False)
class Dispatch:
    """Serves one segment. It holds the kernels that it has used, so a CUDA graph of its work must keep it alive."""

    engine: Engine
    kinds: dict[nn.Module, str]
    dtype: torch.dtype
    """What the blocks compute in."""
    hosts_attention: Callable[..., Tensor] | None = None
    warmed_up: dict[Hashable, Tensors] | None = None
    """While this is set, results are not used, and what has run once at some shapes is skipped."""
    is_graphed: bool = False
    """Whether its work goes into a CUDA graph, and so may look at no value."""
    tally: Tally = field(default_factory=Tally)
    _kernels: set[Kernel] = field(default_factory=set)

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        choice = self._use(block, part.name, inputs)
        for_each_block = bool(choice and tactic_named(choice.tactic).keeps_copies)
        return self._once(block, part.name, inputs, lambda: self._compute(choice, part, block, inputs), for_each_block)

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        inputs = q, k, v, *([hints["mask"]] if hints.get("mask") is not None else [])
        choice = self._use(block, ATTENTION, inputs, self.hosts_attention is None)
        if self.hosts_attention:
            attend = functools.partial(self.hosts_attention, block, heads, q, k, v, **hints)
        else:
            is_untuned = self.engine.traces and (choice is None or choice.tactic == PYTORCH)
            function: Any = for_changing_lengths if is_untuned else TACTICS[choice.tactic if choice else PYTORCH].attend
            attend = functools.partial(function, q, k, v, heads, *inputs[3:])
        return self._once(block, ATTENTION, inputs, lambda: (attend(),))[0]

    def _once(
        self, block: nn.Module, part: str, inputs: Tensors, compute: Callable[[], Tensors], always: bool = False
    ) -> Tensors:
        key = self.kinds[block], part, shapes_of(inputs)
        if self.warmed_up is None or always:
            return self.engine.with_own_caches(key, compute)
        if key in self.warmed_up:
            likes, new = self.warmed_up[key], inputs[0].new_empty_strided  # On meta tensors, empty_like is slow Python.
            return tuple(new(like.shape, like.stride(), dtype=like.dtype) for like in likes)
        outputs = self.engine.with_own_caches(key, compute)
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
        return part.fused(self._toolkit(toolkit), block, *inputs)

    def _toolkit(self, make: Callable[..., Any]) -> Any:
        return make({}, None)

    def _use(self, block: nn.Module, part: str, inputs: Sequence[Tensor], allowed: bool = True) -> Choice | None:
        """Count a run, and give its choice unless that is plain PyTorch."""
        kind = self.kinds[block]
        choice = self.engine.choice(kind, part, shapes_of(inputs))
        tactic = choice.tactic if choice and allowed and is_compiled(choice, inputs) else PYTORCH
        used = choice if tactic != PYTORCH or (allowed and part == ATTENTION) else None
        self.tally.runs[tactic] += 1
        ms = choice.timings.get(choice.tactic, 0) if choice else self.engine.typical_ms(kind, part)
        self.tally.ms[used.tactic if used else PYTORCH] += ms
        if tactic == PYTORCH and part != ATTENTION:
            self.tally.in_pytorch.add((why_in_pytorch(choice), title_of(part)))
        return used


def why_in_pytorch(choice: Choice | None) -> Reason:
    if choice is None or choice.tactic != PYTORCH:
        return Code.NO_PLAN_FOR_SIZES()
    if len(choice.timings) > 1:
        return Code.MEASURED_FASTER()
    return next(map(Code.TACTIC_FAILED, choice.rejected.values()), Code.NOT_TUNED())


def is_compiled(choice: Choice, inputs: Sequence[Tensor]) -> bool:
    tactic = TACTICS.get(choice.tactic)
    return choice.plan is not None or bool(tactic and tactic.toolkit and triton.fits(inputs))


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
