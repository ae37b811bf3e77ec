"""What a tactic is, and what its plans look like from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..core.precisions import DEFAULT_PRECISION
from ..models.family import Family
from ..store.manifest import ATTENTION, Choice, Shapes, Spec
from ..weights.formats import exports

Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Operands to new outputs. It keeps no reference to either, and queues its work on the current stream."""
Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Plan(Protocol):
    is_cache_refused: bool
    """So its kernels are compiled again, as after an update of the driver."""

    def kernel(self, shapes: Shapes) -> Kernel:
        """A kernel for operands of exactly these shapes. A CUDA graph that captured it must keep it alive."""

    def cache(self) -> bytes | None:
        """What was compiled since loading, to be handed back at the next load."""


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
    suits: Callable[[Spec, Family, Choice, torch.device], bool]
    """Whether it is a candidate for a choice."""
    build: Callable[[bytes, InputRanges, torch.device, Path], bytes] | None = None
    """From a part's ONNX graph to a plan."""
    compile: Callable[[nn.Module, Sequence[Tensor]], bytes] | None = None
    """From a part's Python, and operands of its exact shapes, to a plan."""
    load: Callable[[bytes, bytes | None, torch.device], Plan] | None = None
    """From a plan and its cache."""
    tune: Callable[[Callable[[], Any], torch.device], bytes] | None = None
    """From a function that runs a plan without a cache, to the cache with which it is fastest."""
    toolkit: Callable[[dict[Any, Tensor], Any], Any] | None = None
    """For `Part.fused`: from a table for copies of weights, and a `Keep`."""
    attend: Attention | None = None
    precision: str = DEFAULT_PRECISION
    leaks: bool = False
    """Each load of a plan takes some RAM for good, so plans stay loaded when their engine goes."""
    prepares_each_shape: bool = False
    """Its first call at a shape takes some 50 ms."""

    @property
    def keeps_copies(self) -> bool:
        """Of a part's weights, at its precision."""
        return self.toolkit is not None and self.precision != DEFAULT_PRECISION

    def compile_kernels(self, family: Family, block: nn.Module, choice: Choice, dtype: torch.dtype) -> None:
        """For a tactic with a `toolkit`. `block` is on the meta device, so this takes no memory, and nothing runs."""
        inputs: Any = [torch.empty(shape, dtype=dtype, device="meta") for shape in choice.usual]
        if choice.part == ATTENTION and self.attend:
            self.attend(inputs[0], inputs[1], inputs[2], family.heads(block))
        elif self.toolkit and (function := family.part(choice.part).fused):
            function(self.toolkit({}, lambda key, compute: compute()), block, *inputs)


def operand_name(index: int) -> str:
    return f"operand{index}"


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def of_backend(name: str) -> Callable[[Spec, Family, Choice, torch.device], bool]:
    """A backend's plans suit every part of the engines that are built for it, if ONNX can decode their weights."""
    return lambda spec, family, choice, device: (
        spec.environment.backend == name and choice.part != ATTENTION and exports(spec.architecture)
    )
