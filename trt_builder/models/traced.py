"""How a family is described whose networks run block by block, with the host's Python in between.

No CUDA graph spans a call, so weights are bound anew at each block.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..core.profiles import USUAL_TOKENS
from ..core.records import from_plain
from ..graph.part import part_named
from ..store import Spec
from .family import Block, DtypeOf, Family
from .parts import Part, own_forward
from .replica import Storage, StoredLinear, replica_of

_LISTS = nn.ModuleList, nn.Sequential
_OF_A_PRODUCT = "in_features", "out_features", "fp8_inputs", "settings"


@dataclass(frozen=True)
class TracedFamily(Family):
    """Its blocks are traced from the host's own code."""

    blocks: dict[str, Block] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    settings: tuple[str, ...] = ()
    block_by_block: bool = True
    idle_options: tuple[str, ...] = ("img_slice", "wrappers", "callbacks")
    """Options that its blocks only hand on to patches."""
    label: str = ""
    network: str = ""
    """The host's class, with its module."""
    classes: tuple[str, ...] = ()
    """The names of those of its blocks. Without any, the blocks are the layers that repeat in lists."""
    suits: Callable[[dict[str, Any]], bool] = lambda config: True
    """By the arguments of the network's class."""
    example: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """From those to the tree specs of a call's arguments, by name. Without it, they are taken from a real call."""
    references: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    """The tree specs of further arguments, for some number of reference images."""
    usual_tokens: int = USUAL_TOKENS
    guided: bool = True
    """Whether it is usually sampled with CFG, and so at twice the batch."""
    frames_in_batch: str | None = None
    """If each frame is an item of the batch, the argument that counts them."""
    example_elements: int | None = None
    """Where tensors are large: a build tries its plans on inputs of this size, and makes none for exact shapes."""

    def enter(self, run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The host has called `block`. `run` takes it and the arguments of `forward`."""
        return run(block, *args, **kwargs)

    def forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The host's code, as a function of its arguments and weights alone."""
        return own_forward(block, *args, **kwargs)

    def traced(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`forward`, as it is recorded."""
        return self.forward(block, *args, **kwargs)

    def open_axes(self, place: int) -> tuple[int, ...] | None:
        """Of a tensor among the arguments, if they are known. A length of 1 then gets a trace of its own."""
        return None

    def part(self, name: str) -> Part:
        return part_named(name)

    def block(self, module: nn.Module) -> Block | None:
        """No block lies inside another."""
        return None

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        if self.classes:
            return dict(_outermost(network, lambda parent, child: type(child).__name__ in self.classes))
        listed = dict(_outermost(network, _is_listed))
        counts = Counter(map(type, listed.values()))
        return {path: block for path, block in listed.items() if counts[type(block)] > 1}

    def prepare(self, network: nn.Module, spec: Spec) -> nn.Module:
        """Put replicas in place of the blocks, with weights of the types that the host has."""
        architecture = spec.architecture
        for entry in architecture.config["storage"]:
            for path in entry["blocks"]:
                parent, _, name = path.rpartition(".")
                block, storage = network.get_submodule(path), from_plain(Storage, entry)
                replica = replica_of(block, storage, architecture.dtype, spec.precision)
                network.get_submodule(parent)._modules[name] = replica
        return network

    def _describe(self, layer: nn.Module, dtype_of: DtypeOf) -> list[Any]:
        # The host's layers come in several makes, which differ in how they cast their weights.
        return [type(layer).__name__, *super()._describe(layer, dtype_of)[1:]]

    def settings_of(self, layer: nn.Module) -> dict[str, Any]:
        """Return what the kind depends on. Other settings count only for the traces that have read them."""
        own = _OF_A_PRODUCT if isinstance(layer, StoredLinear) else ()
        return {name: getattr(layer, name) for name in own} | super().settings_of(layer)


def _is_listed(parent: nn.Module, child: nn.Module) -> bool:
    composite = bool(child._modules) and not isinstance(child, _LISTS) and next(child.parameters(), None) is not None
    return isinstance(parent, _LISTS) and composite


def _outermost(
    parent: nn.Module, wanted: Callable[[nn.Module, nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if wanted(parent, child):
            yield prefix + name, child
        else:
            yield from _outermost(child, wanted, f"{prefix}{name}.")
