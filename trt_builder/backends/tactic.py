"""What a tactic is, and what its plans look like from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..core.precisions import DEFAULT_PRECISION
from ..graph.part import Part
from ..kernels.attention.operands import Operands, Sparsity
from ..store.manifest import Choice, Shapes, Spec
from ..weights.formats import exports

Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Operands to new outputs. It keeps no reference to either, and queues its work on the current stream."""
Attention = Callable[..., Tensor]
"""From queries, keys and values as (batch, tokens, width), the heads, and perhaps a `mask` of the keys."""
EXACT, SPARSE = "exact", "sparse"
Method = str | Sparsity
"""What an attention is asked to compute: `EXACT`, the name of a precision, or a sparse one with its settings."""
Suits = Callable[[Spec, Part | None, Choice, torch.device], bool]
"""Whether a tactic is a candidate for a choice. An attention has no part."""


class Plan(Protocol):
    is_cache_refused: bool
    """So its kernels are compiled again, as after an update of the driver."""

    def kernel(self, shapes: Shapes) -> Kernel:
        """Return a kernel for operands of exactly these shapes. A CUDA graph that captured it must keep it alive."""

    def cache(self) -> bytes | None:
        """Return what was compiled since loading, to be handed back at the next load."""


@dataclass(frozen=True)
class InputRanges:
    """The shapes of a part's inputs. Weights follow the inputs, and never vary."""

    low: Shapes
    usual: Shapes
    high: Shapes


@dataclass(frozen=True)
class Tactic:
    """One way to run a part or an attention. With neither `load` nor `toolkit`, a part runs in PyTorch."""

    name: str
    suits: Suits
    build: Callable[[bytes, InputRanges, torch.device, Path], bytes] | None = None
    """From a part's ONNX graph to a plan."""
    compile: Callable[[nn.Module, Sequence[Tensor], Callable[[Any], None]], bytes] | None = None
    """From a part's Python, its operands, and a function that runs this tactic's passes, to a plan."""
    load: Callable[[bytes, bytes | None, torch.device], Plan] | None = None
    """From a plan and its cache."""
    tune: Callable[[Callable[[], Any], torch.device], bytes] | None = None
    """From a function that runs a plan without a cache, to the cache with which it is fastest."""
    toolkit: Callable[[dict[Any, Tensor], Any], Any] | None = None
    """For `Part.fused`: from a table for copies of weights, and a `Keep`."""
    attend: Attention | None = None
    approximate: Callable[[Any, Any], Tensor] | None = None
    """From what `prepare` gives, and an attention's `Sparsity` if it has one, to (batch, tokens, heads, size)."""
    prepare: Callable[[Operands], Any] = lambda given: given
    """After this, the attention's inputs in 16 bits may be freed."""
    method: str = EXACT
    """What `approximate` computes: `SPARSE`, or the name of a precision."""
    precision: str = DEFAULT_PRECISION
    leaks: bool = False
    """Each load of a plan takes some RAM for good, so plans stay loaded when their engine goes."""
    prepares_each_shape: bool = False
    """Its first call at a shape takes some 50 ms."""

    @property
    def keeps_copies(self) -> bool:
        """Whether it holds copies of a part's weights, at its precision."""
        return self.toolkit is not None and self.precision != DEFAULT_PRECISION

    def attend_to(self, given: Operands, sparsity: Sparsity | None = None) -> Tensor:
        assert self.approximate is not None
        return self.approximate(self.prepare(given), sparsity)

    def compile_kernels(self, part: Part | None, block: nn.Module, choice: Choice, dtype: torch.dtype) -> None:
        """Compile the kernels of a `toolkit`. `block` is on the meta device, so nothing runs."""
        inputs: Any = [torch.empty(shape, dtype=dtype, device="meta") for shape in choice.usual]
        if part is None and self.attend:
            self.attend(inputs[0], inputs[1], inputs[2], heads_of(choice, block))
        elif self.toolkit and part and part.fused:
            part.fused(self.toolkit({}, lambda key, compute: compute()), block, *inputs)


def heads_of(choice: Choice, block: Any) -> int:
    """Return an attention's heads. A UNet's block has the same number in both of its attentions."""
    return choice.heads or block.attn1.heads


def operand_name(index: int) -> str:
    return f"operand{index}"


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def of_backend(name: str) -> Suits:
    """Return the rule for a backend's plans: they suit each part of its engines, if ONNX can decode the weights."""
    return lambda spec, part, choice, device: (
        spec.environment.backend == name and part is not None and exports(spec.architecture)
    )
