"""Dispatch for a UNet, whose blocks also ask for slices of the batch and for what is kept between steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.tactic import shapes_of
from ...cuda.torch_api import autocast_dtype, without_autocast
from ...graph.part import Part, Tensors
from ...models.unet.run import Piece, Run
from ..dispatch import Dispatch, is_compiled
from ..network import EngineInUse
from .invariants import StepInvariantCache


@dataclass(eq=False)
class UNetDispatch(Dispatch, Run):
    autocast: bool = False
    copies: dict[Any, Tensor] = field(default_factory=dict)
    """The 8-bit copies of weights, for tactics at another precision."""
    invariants: StepInvariantCache = field(default_factory=StepInvariantCache)

    @classmethod
    def on(cls, using: EngineInUse, kinds: dict[nn.Module, str]) -> "UNetDispatch":
        network = using.network
        own: Any = {"autocast": network.host.autocast, "copies": network.executor.copies}
        return cls(using.engine, kinds, getattr(torch, network.dtype), using.attention, **own)

    def piece(self, function: Piece, block: nn.Module, *inputs: Tensor, layers: tuple[str, ...] = ()) -> Tensors:
        return outside_autocast(functools.partial(function, self, block), self.autocast, inputs)

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        if share := self._share_of_batch(part, block, inputs):
            slices = [part.slice(inputs, start, share) for start in range(0, len(inputs[0]), share)]
            return tuple(map(torch.cat, zip(*(self.part(part, block, *some) for some in slices), strict=True)))
        return super().part(part, block, *inputs)

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        choice = self.engine.choice(self.kinds[block], part.name, shapes_of(inputs))
        return choice is not None and choice.plan is not None and self.hosts_attention is None

    def from_prompt(self, layer: nn.Module, prompt: Tensor) -> Tensor:
        return self.invariants.from_prompt(layer, prompt)

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        return self.invariants.from_time(layer, embedding)

    def _toolkit(self, make: Callable[..., Any]) -> Any:
        return make(self.copies, self.invariants.from_weights)

    def _share_of_batch(self, part: Part, block: nn.Module, inputs: Sequence[Tensor]) -> int | None:
        """Return how much to run at a time of a batch that is larger than the engine's."""
        for share in range(len(inputs[0]), 0, -1):
            some = inputs if share == len(inputs[0]) else part.slice(inputs, 0, share)
            if choice := self.engine.choice(self.kinds[block], part.name, shapes_of(some)):
                if some is inputs:
                    return None
                if is_compiled(choice, some):
                    return share
        return None


def outside_autocast(piece: Callable[..., Tensors], autocast: bool, inputs: Tensors) -> Tensors:
    """Run a piece without autocast. Wider tensors are narrowed, as the host's first layer would do."""
    if not autocast or (dtype := autocast_dtype(inputs[0].device.type)) is None:
        return piece(*inputs)
    with without_autocast(inputs[0].device.type):
        return piece(*(tensor.to(dtype) for tensor in inputs))
