"""How a family of networks is described: where its blocks are, and which of those compute the same function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from ..core.records import digest
from ..store import Spec
from ..weights.formats import unpacked
from .layers import lies_under

DtypeOf = Callable[[nn.Module, str, Any], Any]
"""As `Lender.dtype_of`."""


@dataclass(frozen=True)
class Family:
    traced: ClassVar[bool]
    """Whether its blocks are traced. A UNet's are cut into parts by hand."""
    name: str
    settings: tuple[str, ...] = ()
    """Attributes that change what a block or a layer computes, beyond those that torch's layers declare."""

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        """Return the blocks that this family can run, by path."""
        raise NotImplementedError

    def prepare(self, network: nn.Module, spec: Spec) -> nn.Module:
        """Turn the build process's network into the one whose parts are compiled."""
        raise NotImplementedError

    def entries(self, block: nn.Module) -> list[str]:
        """Return the methods other than `forward` through which the host may run a block on plans."""
        return []

    def layers(self, block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """Yield a block and the layers that count for its kind. A path has a dot before each name."""
        return ((f".{path}" * bool(path), layer) for path, layer in block.named_modules(remove_duplicate=False))

    def kind(
        self,
        block: nn.Module,
        dtype_of: DtypeOf = lambda layer, name, weight: weight.dtype,
        without: Sequence[str] = (),
    ) -> str:
        """Return an id shared by all blocks with the same classes, constants and shapes of weights."""
        layers = (each for each in self.layers(block) if not lies_under(each[0][1:], without))
        return digest(self.name, [(path, self._describe(layer, dtype_of)) for path, layer in layers])

    def constants_of(self, layer: nn.Module) -> dict[str, Any]:
        names, state = (*getattr(layer, "__constants__", ()), *self.settings), vars(layer)
        return {name: _plain(state[name]) for name in names if name in state}

    def class_of(self, layer: nn.Module) -> str:
        """Return a layer's class for its kind. The host's makes of one name differ only in how they cast weights."""
        return type(layer).__name__

    def _describe(self, layer: nn.Module, dtype_of: DtypeOf) -> list[Any]:
        own = ((name, weight) for name, weight in layer._parameters.items() if weight is not None)
        tensors = (item for name, weight in own for item in unpacked(name, weight).items())
        shapes = {key: (each.shape, str(dtype_of(layer, key, each))) for key, each in tensors}
        return [self.class_of(layer), self.constants_of(layer), shapes]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__qualname__
