"""What every backend's plans look like from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..store.manifest import Shapes

Kernel = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Operands to new outputs. It keeps no reference to either, and queues its work on the current stream."""


class Plan(Protocol):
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


def operand_name(index: int) -> str:
    return f"operand{index}"


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)
