"""How a family of UNets is described. Their blocks are cut into parts by hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...graph.part import Part
from ...store import Spec
from ..family import Family
from .int8_layers import empty_like, is_in_int8, rounded_layers


@dataclass(frozen=True)
class Block:
    """One class of the host's blocks."""

    forward: Callable[..., Any]
    """(run, block, *the host's arguments): what the host's forward computes, in terms of parts."""
    accepts: Callable[[Any], bool] = lambda block: True
    """Whether `forward` is right for a block of this configuration."""
    time_layer: Callable[[Any], nn.Module] | None = None
    """The layer that `forward` passes to `Run.from_time`."""
    path: str | None = None
    """Where the one such block lies, if its class is too common to be known by."""


@dataclass(frozen=True)
class UNetFamily(Family):
    traced = False
    blocks: dict[str, Block] = field(default_factory=dict)
    """By the name of the host's class. One block may lie inside another."""
    parts: tuple[Part, ...] = ()
    alike: dict[str, str] = field(default_factory=dict)
    """Classes of layers that compute what another does, with the name of that other."""

    def part(self, name: str) -> Part:
        return next(part for part in self.parts if part.name == name)

    def block(self, module: nn.Module) -> Block | None:
        """Return the rule for a module that is a block wherever it lies."""
        block = self.blocks.get(type(module).__name__)
        return block if block and block.path is None else None

    def rule(self, block: nn.Module) -> Block:
        """Return the rule for a block that `find_blocks` gave."""
        return self.blocks[type(block).__name__]

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        rules = ((path, x, self.blocks.get(type(x).__name__)) for path, x in network.named_modules())
        return {path: x for path, x, rule in rules if rule and rule.path in (None, path) and rule.accepts(x)}

    def prepare(self, network: nn.Module, spec: Spec) -> nn.Module:
        for path, layer in rounded_layers(network).items() if is_in_int8(spec.architecture) else ():
            parent, _, name = path.rpartition(".")
            setattr(network.get_submodule(parent), name, empty_like(layer))
        return network

    def layers(self, block: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
        """Yield a block's layers, without the blocks nested in it, which are kinds of their own."""
        yield path, block
        for name, child in block.named_children() if block._modules else ():
            if not self.block(child):
                yield from self.layers(child, f"{path}.{name}")

    def class_of(self, layer: nn.Module) -> str:
        return self.alike.get(name := type(layer).__qualname__, name)

    def constants_of(self, layer: nn.Module) -> dict[str, Any]:
        """Add a quantised linear layer's sides, which it does not declare as PyTorch's does."""
        linear = self.alike.get(type(layer).__qualname__, "").endswith(".Linear")
        return super().constants_of(layer) | {x: vars(layer)[x] for x in nn.Linear.__constants__ if linear}
