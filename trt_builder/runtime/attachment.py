"""For hosts without a place for an accelerator: it is kept on the network itself, and goes when that does."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .accelerator import Accelerator

L = TypeVar("L", bound="ModuleAttachment")

_ATTRIBUTE = "_trt_builder"


class ModuleAttachment:
    accelerator: Accelerator

    def __init__(self, network: Any) -> None:
        self.network = network
        vars(network).update({_ATTRIBUTE: self, "_apply": types.MethodType(_apply, network)})

    def __deepcopy__(self, memo: Any) -> None:
        """Leave a copy of the network, which has other weights, in PyTorch until it is accelerated itself."""

    @classmethod
    def of(cls: type[L], network: Any) -> L | None:
        found = getattr(network, _ATTRIBUTE, None)
        return found if isinstance(found, cls) else None

    @property
    def memory_on(self) -> torch.device | None:
        return self.accelerator.network.device if self.accelerator.holds_memory else None

    def release(self, plans_too: bool = True) -> None:
        self.accelerator.network.release(plans_too)

    def before_a_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Free our memory if the network is leaving the card."""
        if (device := self.memory_on) and convert(torch.empty(0, device=device)).device != device:
            self.release(plans_too=False)

    def leave(self) -> None:
        self.release()
        del vars(self.network)[_ATTRIBUTE], vars(self.network)["_apply"]


def _apply(network: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Take the place of `Module._apply`, through which every move of the network goes."""
    if attachment := ModuleAttachment.of(network):
        attachment.before_a_move(convert)
    return type(network)._apply(network, convert, *args, **kwargs)
