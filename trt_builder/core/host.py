"""What the library knows of a host and of its model. The packages under hosts/ fill these in."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .records import digest

if TYPE_CHECKING:
    from torch import nn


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

    @property
    def is_image_vae(self) -> bool:
        """Whether it is one whose calls are known beforehand, and whose parts all run on our kernels."""
        return self.family in ("ldm-vae", "diffusers-vae")

    @property
    def is_vae(self) -> bool:
        """Whether it is a VAE's decoder or encoder."""
        return "half" in self.config

    @property
    def is_stage(self) -> bool:
        """Whether it is a network beside the model that no family knows by name, such as a text encoder."""
        return "structure" in self.config

    @property
    def may_wait_for_python(self) -> bool:
        """Whether no CUDA graph outlives its calls, so that only real ones tell what an engine gains."""
        return self.is_stage or (self.is_vae and not self.is_image_vae)

    def __str__(self) -> str:
        return f"{self.label} ({self.dtype}, {self.host})"


@dataclass(frozen=True)
class Host:
    package: str | tuple[str, ...]
    """The package of the host's own layers, or several. Code from anywhere else is a patch."""
    busy: Callable[[], bool] = lambda: False
    """Whether the host has work queued. The tuner then gets only short pauses before its images."""
    settings: dict[str, str] = field(default_factory=dict)
    """What the build process needs to set the host up in the same way."""
    builder: str = "Retry in the TensorRT tab"
    """Where its users try a failed build again, for messages."""
    orderer: str = ""
    """How they come by a new engine, if not in the same place."""
    autocast: bool = False
    """The host's own code needs autocast to the weights' dtype. Our pieces of its blocks run without."""
    patches_at_use: Callable[["nn.Module"], bool] = lambda layer: False
    """Whether the host does more to a layer's weights at each use than move and cast them."""
    layer_packages: tuple[str, ...] = ()
    """Those of other packs whose layers compute as the host's do, from weights in a format that plans read."""
    is_patched: Callable[["nn.Module"], bool] = lambda layer: False
    """Whether one of those layers does more than that for now."""
    wrapped_forward: Callable[["nn.Module"], tuple[dict[str, Any], str] | None] = lambda layer: None
    """For a layer whose forward the host has wrapped: the table and key under which that keeps the layer's own."""
    rounds_inputs: Callable[["nn.Module"], bool | None] = lambda layer: None
    """For a quantised layer: true if the host rounds its inputs to that format too, false if the file forbids it."""
    attention: Callable[[dict[str, Any]], Any] = lambda options: None
    """The attention under a call's options: None for the plain one, a `Reason` that names another pack's, or the
    host's own that the user has chosen. That is called as `(block, heads, q, k, v)`. Its `method(options, operands)`
    is what a tactic may compute in its place, if any may. `is_sparse` and `is_int8` tell which that can be, and
    a sparse one's `is_exact(options, tokens)` whether it leaves this call dense."""
    preferred_attention: Callable[["nn.Module", dict[str, Any]], Any] = lambda layer, options: None
    """As `attention`, for a layer through which the model's file has chosen one. None if it has no say."""
    equivalent_keywords: Callable[[dict[str, Any]], dict[str, Any]] = lambda keywords: keywords
    """From a block's keywords to others with which it computes the same, and hands less work to call-outs."""
    exact_options: dict[str, Any] = field(default_factory=dict)
    """Under these options, the host's attention is the plain one."""
    tracing: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Meanwhile, the host's layers use only PyTorch's own operations."""
    intercepting: Callable[..., AbstractContextManager[Any]] = lambda attend, call_out, mark: nullcontext()
    """Meanwhile, the host's blocks use only PyTorch's own operators. In place of their attention they call
    `attend("module:name", the function of that name, *its arguments)`, and of any other operator `call_out` alike.
    A rotary embedding's result is replaced by `mark(result, x, table, whether its pairs are split)`."""
    called_as: dict[str, str] = field(default_factory=dict)
    """For a name that `intercepting` gives and no block calls: the function that the blocks call in its place."""
    attention_names: tuple[str, ...] = ()
    """How those names begin."""
    is_attention: Callable[[Any], bool] = lambda function: False
    """Whether a function is the one that `attention` tells of."""
    casts: tuple[str, ...] = ()
    """The modules and functions that fetch a layer's weights. Leases call them too, so packs may replace them."""
    names_replacements: bool = False
    """Any other foreign function that its layers call is a patch. Else such a function only costs a new check."""
    own_memory: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Meanwhile, memory comes from PyTorch's allocator and may be kept. None of the host's may be freed."""
    capturing: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Meanwhile, the host's code neither waits for the card nor asks it anything, which would ruin a capture."""
    raise_if_cancelled: Callable[[], None] = lambda: None
    """Called while an image waits for a build or for the tuner."""
    after_error: Callable[[BaseException], None] = lambda error: None
    """Drops whatever the error may have left half done in the host."""

    @property
    def packages(self) -> tuple[str, ...]:
        return (self.package,) if isinstance(self.package, str) else self.package
