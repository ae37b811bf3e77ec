"""How a family is described whose blocks are traced. The host's own Python runs between them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..core.profiles import USUAL_TOKENS
from ..core.records import from_plain
from ..store import Spec
from .family import Family
from .layers import other_methods, own_forward
from .replica import Storage, StoredLinear, replica_of

_LISTS = nn.ModuleList, nn.Sequential
_OF_A_PRODUCT = "in_features", "out_features", "fp8_inputs", "settings"


@dataclass(frozen=True)
class TracedFamily(Family):
    traced = True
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
    fused_paths: tuple[str, ...] = ()
    """Flags on which the host's layers take a path of their own, past their blocks. They are off while ours run."""
    slice_budgets: tuple[str, ...] = ()
    """Constants of the host's files, by which its layers take a tensor in slices. Traces take it whole."""
    channels_last: bool = False
    """Whether the tracer lays images and videos out with their channels last."""
    frames_in_batch: str | None = None
    """If each frame is an item of the batch, the argument that counts them."""
    example_elements: int | None = None
    """Where tensors are large: a build tries its plans on inputs of this size, and makes none for exact shapes."""

    def enter(self, run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Take the host's call of `block`. `run` gets the block and the arguments of `forward`."""
        return run(block, *args, **kwargs)

    def forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Run the host's code, as a function of its arguments and weights alone."""
        return own_forward(block, *args, **kwargs)

    def crop(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return smaller arguments that do for a block's first check, if these are large."""
        return None

    def open_axes(self, place: int) -> tuple[int, ...] | None:
        """Return the axes of an argument that may vary, if known. A length of 1 then gets a trace of its own."""
        return None

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        if self.classes:
            return dict(outermost(network, lambda parent, child: type(child).__name__ in self.classes))
        listed = dict(outermost(network, _is_listed))
        counts = Counter(map(type, listed.values()))
        return {path: block for path, block in listed.items() if counts[type(block)] > 1}

    def entries(self, block: nn.Module) -> list[str]:
        """Return the methods that use some layer of the block. Named classes of blocks are known to need none."""
        methods = {} if self.classes else other_methods(block)
        return [name for name, method in methods.items() if block._modules.keys() & method.__code__.co_names]

    def prepare(self, network: nn.Module, spec: Spec) -> nn.Module:
        """Put replicas in place of the blocks, with weights of the types that the host has."""
        architecture, entries = spec.architecture, spec.architecture.config.get("storage", ())
        stored = {path: from_plain(Storage, entry) for entry in entries for path in entry["blocks"]}
        for path, storage in (stored or dict.fromkeys(self.find_blocks(network), Storage({}, {}))).items():
            parent, _, name = path.rpartition(".")
            replica = replica_of(network.get_submodule(path), storage, architecture.dtype, spec.precision)
            network.get_submodule(parent)._modules[name] = replica
        return network

    def constants_of(self, layer: nn.Module) -> dict[str, Any]:
        """Return what a layer's kind depends on. Other settings count only for the traces that have read them."""
        own = _OF_A_PRODUCT if isinstance(layer, StoredLinear) else ()
        return {name: getattr(layer, name) for name in own} | super().constants_of(layer)


def _is_listed(parent: nn.Module, child: nn.Module) -> bool:
    composite = bool(child._modules) and not isinstance(child, _LISTS) and next(child.parameters(), None) is not None
    return isinstance(parent, _LISTS) and composite


def outermost(
    parent: nn.Module, wanted: Callable[[nn.Module, nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if wanted(parent, child):
            yield prefix + name, child
        else:
            yield from outermost(child, wanted, f"{prefix}{name}.")
