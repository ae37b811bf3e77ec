"""The families of all other networks of a workflow, such as text encoders and upscalers. None is known by name."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..cuda.channels_last import channels_first, channels_last
from .layers import own_forward
from .traced import TracedFamily, outermost
from .vae.families import LTX_VAE

_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict


@dataclass(frozen=True)
class StageFamily(TracedFamily):
    settings: tuple[str, ...] = ("_padding", "_reversed_padding_repeated_twice")
    example_elements: int | None = 1 << 27
    rank: int = 0
    """The number of axes of the images or videos that have their channels last from block to block, if any."""

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        """Return the outermost layers of layers whose class repeats, and which are in a list or hold none."""
        counts = Counter(map(type, network.modules()))

        def is_block(parent: nn.Module, layer: nn.Module) -> bool:
            if counts[type(layer)] < 2 or isinstance(layer, _CONTAINERS) or type(layer).forward is nn.Module.forward:
                return False
            holds_a_list = any(isinstance(each, nn.ModuleList) for each in layer.modules())
            has_layers = any(next(each.parameters(), None) is not None for each in layer.children())
            return has_layers and (isinstance(parent, _CONTAINERS) or not holds_a_list)

        return dict(outermost(network, is_block))

    def enter(self, run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._turned(channels_first, run(block, *self._turned(channels_last, args), **kwargs))

    def forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._turned(channels_last, own_forward(block, *self._turned(channels_first, args), **kwargs))

    def open_axes(self, place: int) -> tuple[int, ...] | None:
        """Leave out the channels of the first argument. A single frame then gets a trace of its own, too."""
        return tuple(range(self.rank - 1)) if self.rank and place == 0 else None

    def _turned(self, turn: Callable[[Tensor], Tensor], value: Any) -> Any:
        """Return views of the tensors in nested tuples. A list stays itself, since a block may change it."""
        if type(value) is tuple and self.rank:
            return tuple(self._turned(turn, item) for item in value)
        return turn(value) if self.rank and isinstance(value, Tensor) and value.ndim == self.rank else value


STAGE = StageFamily(name="stage")
IMAGE_STAGE = StageFamily(name="image-stage", rank=4, channels_last=True, example_elements=1 << 24)
VIDEO_STAGE = StageFamily(name="video-stage", rank=5, channels_last=True, example_elements=1 << 24)


def family_for(network: nn.Module) -> TracedFamily:
    """Return the family that suits most of the blocks' weights: those of 2D or 3D convolutions, or any others."""
    if f"{type(network).__module__}.{type(network).__name__}" == LTX_VAE.network:
        return LTX_VAE
    by_rank = Counter[int]()
    for weight in (weight for block in STAGE.find_blocks(network).values() for weight in block.parameters()):
        by_rank[weight.ndim] += weight.numel()
    return {4: IMAGE_STAGE, 5: VIDEO_STAGE}.get(max(by_rank, key=by_rank.__getitem__, default=0), STAGE)
