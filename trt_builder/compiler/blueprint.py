"""A host as the build process sees it. It is found by its name."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol

from ..core.host import Architecture, Host
from ..core.profiles import CallShape

if TYPE_CHECKING:
    from torch import nn


class Blueprint(Protocol):
    """How the build process makes and calls a host's network, with no checkpoint."""

    def host(self) -> Host: ...

    def network(self, architecture: Architecture) -> "nn.Module":
        """On the meta device, with plain layers."""

    def can_share_halves(self, network: Any) -> bool:
        """Whether only the latent and the timestep act before the first cross-attention."""

    def call(self, network: Any, architecture: Architecture, shape: CallShape) -> Any:
        """Run the network's own forward on meta tensors."""


def blueprint(host: str, settings: dict[str, str]) -> Blueprint:
    return importlib.import_module(f"..hosts.{host}.blueprint", __package__).Blueprint(settings)
