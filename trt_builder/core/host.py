"""What the library knows of a host and of its model. The packages under hosts/ fill these in."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .records import digest

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    """A network without its weights. Checkpoints that share one share its engines."""

    host: str
    family: str
    label: str
    dtype: str
    config: dict[str, Any]

    @functools.cached_property
    def id(self) -> str:
        return digest(self.host, self.family, self.dtype, self.config)

    def __str__(self) -> str:
        return f"{self.label} ({self.dtype}, {self.host})"


@dataclass(frozen=True)
class Host:
    package: str | tuple[str, ...]
    """The package of the host's own layers, or several. Code from anywhere else is a patch."""
    busy: Callable[[], bool] = lambda: False
    """Whether the host has work queued. The tuner times nothing while it does."""
    altered: Callable[["nn.Module"], bool] = lambda layer: False
    """Whether the host casts or patches a layer's weights at each use."""
    attention: Callable[..., Any] | None = None
    """The attention function that the host is set to: (q, k, v, heads) to its output."""
    settings: dict[str, str] = field(default_factory=dict)
    """What the build process needs to set the host up in the same way."""
    fetch: Callable[["nn.Module", "Tensor"], tuple[dict[str, Any], dict[str, Any]]] | None = None
    """For an altered layer and an input: its weights as the host would use them, and the settings of a plain layer."""
    autocast: bool = False
    """The host's own code needs autocast to the weights' dtype. Our pieces of its blocks run without."""
    builder: str = "Build TRT Engine"
    """Where its users build engines, for messages."""
    patches_at_use: Callable[["nn.Module"], bool] = lambda layer: False
    """Whether it does more to an altered layer's weights than move and cast them."""
    fp8_inputs: Callable[["nn.Module"], bool | None] = lambda layer: None
    """For a layer in FP8: true if the host rounds its inputs to FP8 too, false if the checkpoint forbids that."""
    tracing: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Meanwhile, the host's layers use only PyTorch's own operations."""
