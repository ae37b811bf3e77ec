"""VAEs that take a video chunk by chunk. Their blocks are traced, one video at a time, with the channels last."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...cuda.channels_last import ChannelsLast, channels_first, channels_last, dense
from ..parts import own_forward
from ..traced import TracedFamily
from .caches import Caches, Kept, lent

_LEAST_SIDE = 4
_FRAMES, _HEIGHT, _WIDTH = 1, 2, 3


@dataclass(frozen=True)
class CausalVae(TracedFamily):
    """Attentions stay the host's. diffusers puts the model's name before each of `classes`."""

    settings: tuple[str, ...] = ("_padding", "_reversed_padding_repeated_twice")
    example_elements: int | None = 1 << 24
    any_chunk: bool = False
    """The length of a chunk follows the video's. Else there are few, and each gets plans of its own."""

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        return dict(self._blocks_in(network, ""))

    def enter(self, run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        names, idle = _parameters(type(block).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        x, caches = given.pop(names[0]), Caches(block, given)
        if x.ndim != 5 or not x.numel() or min(x.shape[-2:]) < _LEAST_SIDE or not caches.are_known:
            return own_forward(block, *args, **kwargs)
        rest = tuple(sorted((name, value) for name, value in given.items() if name not in idle and value is not None))
        whole = x, rest, caches.take()
        results = [run(block, *_mapped(functools.partial(_item, at), whole)) for at in range(len(x))]
        result, kept = _mapped(lambda *items: channels_first(torch.cat(items) if items[1:] else items[0]), *results)
        caches.put(kept)
        return result

    def forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, rest, kept = _mapped(channels_first, args)
        after: list[Kept] = []
        with lent(block, kept, after) as caches:
            result = own_forward(block, x, **dict(rest), **caches)
        return _mapped(channels_last, (result, after[0]))

    def traced(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with ChannelsLast():
            return _mapped(dense, self.forward(block, *args))

    def open_axes(self, place: int) -> tuple[int, ...] | None:
        return (_FRAMES, _HEIGHT, _WIDTH) if self.any_chunk and place == 0 else (_HEIGHT, _WIDTH)

    def _blocks_in(self, parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if re.sub("^(Wan|QwenImage)", "", type(child).__name__) in self.classes:
                yield prefix + name, child
            elif "Attention" not in type(child).__name__:
                yield from self._blocks_in(child, f"{prefix}{name}.")


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[list[str], set[str]]:
    """Their names, and those that need not be given and are never read, which would each double the traces."""
    found = list(inspect.signature(forward).parameters.values())[1:]
    operands = (each.argval for each in dis.get_instructions(inspect.unwrap(forward)))
    read = {name for each in operands for name in (each if type(each) is tuple else [each]) if type(name) is str}
    return [each.name for each in found], {each.name for each in found if each.default is not each.empty} - read


def _item(at: int, batch: Tensor) -> Tensor:
    return channels_last(batch[at : at + 1] if len(batch) > 1 else batch)


def _mapped(function: Callable[..., Tensor], *trees: Any) -> Any:
    """Over the videos in nested tuples."""
    if type(trees[0]) is tuple:
        return tuple(_mapped(function, *items) for items in zip(*trees, strict=True))
    return function(*trees) if isinstance(trees[0], Tensor) and trees[0].ndim == 5 else trees[0]


WAN_VAE = CausalVae(
    name="wan-vae", classes=("ResidualBlock", "Resample", "CausalConv3d", "RMS_norm", "DupUp3D", "AvgDown3D")
)
LTX_VAE = CausalVae(
    name="ltx-vae",
    classes=("ResnetBlock3D", "DepthToSpaceUpsample", "SpaceToDepthDownsample", "CausalConv3d", "PixelNorm"),
    any_chunk=True,
)
