"""How a family of models is described."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..core.records import digest
from ..store import Spec
from ..weights.formats import unpacked
from .parts import Part

DtypeOf = Callable[[nn.Module, str, Any], Any]
"""As `Lender.dtype_of`."""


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
class Family:
    name: str
    blocks: dict[str, Block]
    """By the name of the host's class."""
    parts: tuple[Part, ...]
    settings: tuple[str, ...]
    """Attributes that change what a block or a layer computes, beyond those that torch's layers declare."""
    one_image_at_a_time: bool = False
    alike: dict[str, str] = field(default_factory=dict)
    """Classes of layers that compute what another does, with the name of that other."""
    heads: Callable[[Any], int] = lambda block: block.attn1.heads
    """Of a block's attentions."""
    block_by_block: bool = False
    """See `TracedFamily`."""
    fused_paths: tuple[str, ...] = ()
    """Flags on which the host's layers take a path of their own, past their blocks. They are off while ours run."""

    def part(self, name: str) -> Part:
        return next(part for part in self.parts if part.name == name)

    def block(self, module: nn.Module) -> Block | None:
        """For a module that is a block wherever it lies."""
        block = self.blocks.get(type(module).__name__)
        return block if block and block.path is None else None

    def rule(self, block: nn.Module) -> Block:
        """For one of those that `find_blocks` gave."""
        return self.blocks[type(block).__name__]

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        """The blocks that this family can run, by path. One may lie inside another."""
        return {
            path: module
            for path, module in network.named_modules()
            if (block := self.blocks.get(type(module).__name__))
            and block.path in (None, path)
            and block.accepts(module)
        }

    def prepare(self, network: nn.Module, spec: Spec) -> nn.Module:
        """From the build process's network to the one whose parts are exported."""
        return network

    def layers(self, module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
        """`module` and all below it, without the blocks nested in it."""
        yield path, module
        for name, child in module.named_children() if module._modules else ():
            if not self.block(child):
                yield from self.layers(child, f"{path}.{name}")

    def kind(
        self,
        block: nn.Module,
        dtype_of: DtypeOf = lambda layer, name, weight: weight.dtype,
        without: Sequence[str] = (),
    ) -> str:
        """An id shared by all blocks that compute the same function of their inputs and weights."""
        layers = (each for each in self.layers(block) if not lies_under(each[0][1:], without))
        return digest(self.name, [(path, self._describe(layer, dtype_of)) for path, layer in layers])

    def settings_of(self, layer: nn.Module) -> dict[str, Any]:
        names, state = (*getattr(layer, "__constants__", ()), *self.settings), vars(layer)
        return {name: _plain(state[name]) for name in names if name in state}

    def _describe(self, layer: nn.Module, dtype_of: DtypeOf) -> list[Any]:
        name = type(layer).__qualname__
        return [
            self.alike.get(name, name),
            self.settings_of(layer),
            {
                key: (each.shape, str(dtype_of(layer, key, each)))
                for name, weight in layer._parameters.items()
                if weight is not None
                for key, each in unpacked(name, weight).items()
            },
        ]


def lies_under(path: str, layers: Sequence[str]) -> bool:
    return any(path == layer or path.startswith(f"{layer}.") for layer in layers)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__qualname__
