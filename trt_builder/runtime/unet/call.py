"""A call of a UNet or of its ControlNet, with all that it takes to replay it as one CUDA graph."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.profiles import PIXELS_PER_LATENT, CallShape
from ...core.reasons import Reason
from ...cuda.torch_api import tree_map
from ..call import Call

Forward = Callable[[dict[str, Any]], Any]
_NO_SHAPE = CallShape(0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class UNetCall(Call):
    forward: Forward | None
    """The host's own forward. It depends on nothing that varies but its argument, and may be called many times.
    Without it, the call runs block by block."""
    inputs: dict[str, Any]
    """Tensors, or lists and dicts of them, with a "latent" and a "prompt"."""
    guided: bool = False
    """Probably a CFG batch, in which nothing but the latent and the timestep acts before the first cross-attention."""
    patch: Reason | None = None
    """Why only `original` gives the right result. It is then called exactly once."""
    frozen: Hashable = None
    """The same for calls between which only the host's own code runs, so that no weight is rewritten. Else None."""
    exact: Forward | None = None
    """As `forward`, with the plain attention in place of the chosen one."""

    @classmethod
    def of(cls, forward: Any, inputs: dict[str, Any], **rest: Any) -> "UNetCall":
        latent, prompt, shape = inputs["latent"], inputs.get("prompt"), _NO_SHAPE
        if latent.ndim == 4 and isinstance(prompt, Tensor) and prompt.ndim == 3:
            height, width = (side * PIXELS_PER_LATENT for side in latent.shape[2:])
            shape = CallShape(len(latent), width, height, prompt.shape[1])
        usual: Any = {"shape": shape, "original": functools.partial(_with_fresh, forward, inputs)}
        return cls(forward=forward, inputs=inputs, device=latent.device, dtype=latent.dtype, **usual | rest)

    @property
    def is_usual(self) -> bool:
        """Whether it has one latent and one prompt."""
        return self.shape is not _NO_SHAPE

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ only in the values of their tensors."""
        return _tree_spec(self.inputs)

    def halves_differ(self) -> Tensor:
        """Return true or false, on the device."""
        latent, timestep = self.inputs["latent"], self.inputs["timestep"].expand(len(self.inputs["latent"]))
        return torch.ne(*latent.chunk(2)).any() | torch.ne(*timestep.chunk(2)).any()

    def in_pytorch(self) -> Any:
        return _with_fresh(self.forward, self.inputs)


def fresh(inputs: Any) -> Any:
    """Return the same tensors in new lists. Hosts empty the lists that they are given."""
    return tree_map(lambda leaf: leaf, inputs)


def _with_fresh(forward: Any, inputs: dict[str, Any]) -> Any:
    return forward(fresh(inputs))


def _tree_spec(tree: Any) -> Hashable:
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype, tree.device
    if isinstance(tree, dict):
        return tuple((name, _tree_spec(item)) for name, item in tree.items())
    return tuple(map(_tree_spec, tree)) if isinstance(tree, list | tuple) else tree
