"""One call of a network, as a host hands it over."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.profiles import CallShape


@dataclass(frozen=True)
class PureCall:
    """A call that depends on one tensor and the weights alone, and so can run as one segment."""

    forward: Callable[[Tensor], Tensor]
    input: Tensor
    is_worth_a_graph: bool


@dataclass(frozen=True, kw_only=True)
class Call:
    original: Callable[[], Any]
    """The call as the host made it. The blocks that it enters run on the engine."""
    shape: CallShape
    """What the engine is chosen, and named, by."""
    device: torch.device
    dtype: torch.dtype
    weights: Hashable = None
    """Differs whenever the host knows that the weights do."""
    prompt: Hashable = None
    """The same for calls that probably share their prompt. None if weights may be rewritten between calls."""
    attention: Callable[..., Tensor] | None = None
    """The host's own function that the user has chosen: see `Host.attention`."""
    allows_graphs: bool = True
    """Whether single blocks may be replayed as CUDA graphs."""
    pure: PureCall | None = None
