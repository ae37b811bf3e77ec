"""The factory through which the build process makes a host's networks."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol

from ..core.host import Architecture, Host
from ..core.profiles import CallShape

if TYPE_CHECKING:
    from torch import nn


class ModelFactory(Protocol):
    """How the build process makes and calls a host's network, with no checkpoint."""

    def host(self) -> Host: ...

    def network(self, architecture: Architecture) -> "nn.Module":
        """Make the network on the meta device, with plain layers."""

    def can_share_halves(self, network: Any) -> bool:
        """Tell whether only the latent and the timestep act before the first cross-attention."""

    def call(self, network: Any, architecture: Architecture, shape: CallShape) -> Any:
        """Run the network's own forward on meta tensors."""


def factory_for(host: str, settings: dict[str, str]) -> ModelFactory:
    return importlib.import_module(f"..hosts.{host}.factory", __package__).ModelFactory(settings)
