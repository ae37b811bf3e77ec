"""One call of the network, as a host hands it over."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.profiles import PIXELS_PER_LATENT, CallShape
from ..cuda.torch_api import tree_map


@dataclass(frozen=True)
class Call:
    forward: Callable[[dict[str, Any]], Any] | None
    """The host's own forward. It depends on nothing that varies but its argument, and may be called many times.
    Without it, the call runs block by block."""
    inputs: dict[str, Any]
    """Tensors, or lists and dicts of them. "latent" is always there, and "prompt" unless `size` is given."""
    weights: Hashable = None
    """Differs whenever the host knows that the weights do."""
    prompt: Hashable = None
    """The same for calls that probably share their prompt. None if weights may be rewritten between calls."""
    guided: bool = False
    """Probably a CFG batch, in which nothing but the latent and the timestep acts before the first cross-attention."""
    original: Callable[[], Any] | None = None
    """The call as the host made it, where that has arguments which only a patch would read."""
    patch: str | None = None
    """Why only `original` gives the right result, as the end of a sentence. It is then called exactly once."""
    alone: Hashable = None
    """The same for calls between which only the host's own code runs, so that no weight is rewritten. Else None."""
    size: CallShape | None = None
    """For a network without a prompt."""
    worth_a_graph: bool = True
    """A graph holds on to the memory of its call. Without one, a call that is patched runs in PyTorch."""
    miniature: dict[str, Any] | None = None
    """Small inputs on which PyTorch's own error is measured, where the real ones would not fit in float32."""
    attention: Callable[..., Tensor] | None = None
    """The host's own function that the user has chosen: see `Host.attention`."""
    exact: Callable[[dict[str, Any]], Any] | None = None
    """As `forward`, with the plain attention in place of that one."""

    @property
    def device(self) -> Any:
        return self.inputs["latent"].device

    @property
    def dtype(self) -> torch.dtype:
        return self.inputs["latent"].dtype

    @property
    def shape(self) -> CallShape:
        if self.size:
            return self.size
        batch, _, height, width = self.inputs["latent"].shape
        return CallShape(batch, width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, self.inputs["prompt"].shape[1])

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ only in the values of their tensors."""
        return _tree_spec(self.inputs)

    def halves_differ(self) -> Tensor:
        """True or false, on the device."""
        latent, timestep = self.inputs["latent"], self.inputs["timestep"].expand(len(self.inputs["latent"]))
        return torch.ne(*latent.chunk(2)).any() | torch.ne(*timestep.chunk(2)).any()

    def in_pytorch(self) -> Any:
        assert self.forward is not None
        return self.forward(fresh(self.inputs))

    def as_given(self) -> Any:
        return self.original() if self.original else self.in_pytorch()


def fresh(inputs: Any) -> Any:
    """The same tensors in new lists. Hosts empty the lists that they are given."""
    return tree_map(lambda leaf: leaf, inputs)


def _tree_spec(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype, tree.device
    if isinstance(tree, dict):
        return tuple((name, _tree_spec(item)) for name, item in tree.items())
    return tuple(map(_tree_spec, tree)) if isinstance(tree, list | tuple) else tree
