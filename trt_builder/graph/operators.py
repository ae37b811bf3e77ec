"""Our operators in a block's FX graph, beside ATen's.

A graph's first input is the `block` whose weights it reads, so one graph serves every block of a kind. Its second is
the `run` that carries out its parts and call-outs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, fx

from ..kernels.attention.operands import Operand

F = TypeVar("F", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}
"""By the names that stored graphs use."""
SIZE_INPUT = torch.int32


class Run(Protocol):
    device: torch.device
    symbols: dict[str, int]

    def part(self, name: str, tensors: list[Tensor]) -> Sequence[Tensor]: ...

    def call_out(self, index: int, tensors: list[Tensor], numbers: list[int]) -> Sequence[Tensor]: ...


def operator(function: F) -> F:
    """Register a function as an operator. Printed graphs show it as `trt_builder_NAME`."""
    OPERATORS[function.__name__], function.__module__ = function, "trt_builder"
    return function


@operator
def weight(block: Any, name: str) -> Tensor:
    *path, own = name.split(".")
    for each in path:
        block = block._modules[each]
    return block._parameters[own]


@operator
def linear(block: Any, path: str, x: Tensor) -> Tensor:
    """Call one of the block's `StoredLinear` layers, whose format says how the product runs."""
    return block.get_submodule(path)(x)


@fx.node.has_side_effect
@operator
def attention(run: Run, index: int, tensors: list[Tensor], numbers: list[int]) -> Sequence[Tensor]:
    """Attend with the first three tensors, by the tuned tactic or by the function that the user has chosen."""
    return run.call_out(index, tensors, numbers)


@fx.node.has_side_effect
@operator
def call_out(run: Run, index: int, tensors: list[Tensor], numbers: list[int]) -> Sequence[Tensor]:
    """Call Python that was not traced. `index` is that of its `CallOut`."""
    return run.call_out(index, tensors, numbers)


@operator
def operand(*fields: Any) -> list[Operand]:
    """Return an attention's queries, keys or values as an `Operand`. It empties the list, and so can free them."""
    return [Operand(*fields)]


def rotary(result: Tensor, x: Tensor, table: Tensor, split: bool) -> Tensor:
    """Mark the result of a rotary embedding, for the pass that fuses it. No stored graph has this."""
    return result


@operator
def neighbourhood(q: Tensor, k: Tensor, v: Tensor, window: list[int], scale: float) -> Tensor:
    """Attend to a box of keys around each query. It is a part by itself, so that this kernel competes with ours."""
    return torch.ops.comfy_kitchen.na3d(q, k, v, window, [False] * len(window), scale)


@operator
def segment_rows(run: Run, ends: list[int], rows: list[int]) -> Tensor:
    """Return, for each token, the row of the segment that it lies in."""
    result = torch.empty(ends[-1], dtype=torch.int32, device=run.device)
    for start, end, row in zip([0, *ends], ends, rows, strict=False):
        result[start:end].fill_(row)
    return result


@operator
def part(run: Run, name: str, tensors: list[Tensor]) -> Sequence[Tensor]:
    """Run a subgraph by the tactic that the engine has for it."""
    return run.part(name, tensors)


@operator
def symbol(run: Run, name: str) -> int:
    """Return the value of an open size in this call."""
    return run.symbols[name]


@operator
def size_input(run: Run, length: int) -> Tensor:
    """Return a tensor that only has a length. Plans take no numbers, so this gives a part a size that no input has."""
    return torch.empty(length, dtype=SIZE_INPUT, device=run.device)


@operator
def device_of(x: Tensor) -> torch.device:
    return x.device
