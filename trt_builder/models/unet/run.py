"""The calls through which a UNet's hand-written blocks get their work done."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...graph.part import Part, Tensors
from ..layers import attend

Piece = Callable[..., Tensors]


class Run:
    """What a block's replacement calls to get its work done. This base class does it all in plain PyTorch."""

    halves_equal = False
    """Under CFG, the two halves of the batch are equal until the prompt enters. Only one need be computed."""

    def __init__(self, hosts_attention: Callable[..., Tensor] | None = None) -> None:
        self.hosts_attention = hosts_attention

    def distinct(self, x: Tensor) -> Tensor:
        return x[: len(x) // 2] if self.halves_equal else x

    def enter(self, forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Take the host's call of `block`."""
        return forward(self, block, *args, **kwargs)

    def piece(self, function: Piece, block: nn.Module, *inputs: Tensor, layers: tuple[str, ...] = ("",)) -> Tensors:
        """Run `function(run, block, *inputs)`, which reads only those and `layers`, and so could be a CUDA graph."""
        return function(self, block, *inputs)

    def piece_of(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        """Run the piece that is one part and nothing else."""
        return self.piece(_piece_of(part), block, *inputs, layers=part.layers)

    def weights_of(self, block: nn.Module) -> AbstractContextManager[Any]:
        """Meanwhile, code outside any piece may read the block's weights."""
        return nullcontext()

    def can_join(self, block: nn.Module) -> bool:
        """Tell whether to run a block and those nested in it as one piece, in place of calling each."""
        return False

    def can_read(self, option: str) -> bool:
        """Tell whether the host's code for this network may look at an option of that name."""
        return True

    def attends_as(self, options: dict[str, Any]) -> bool:
        """Tell whether `attention` computes what the host would under these options."""
        return True

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        return part.function(block, *inputs)

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        """Tell whether to run `part`, which spans the whole block, in place of the block's smaller parts."""
        return False

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        """Attend. `hints` are what the host passes to its own attention here."""
        return self.hosts_attention(block, heads, q, k, v, **hints) if self.hosts_attention else attend(q, k, v, heads)

    def from_prompt(self, layer: nn.Module, prompt: Tensor) -> Tensor:
        """Return `layer(prompt)`, which need not be computed again until the prompt or the weights change."""
        return layer(prompt)

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        """Return `layer(silu(embedding))`, which can be computed for all blocks at once."""
        return layer(F.silu(embedding))


def twice(x: Tensor) -> Tensor:
    return torch.cat([x, x])


@functools.cache
def _piece_of(part: Part) -> Piece:
    """Return a part's piece. Graphs and checks are kept by the piece, so each part has one."""
    return lambda run, block, *inputs: run.part(part, block, *inputs)
