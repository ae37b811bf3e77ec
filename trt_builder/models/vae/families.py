"""The families of VAEs. Their blocks are traced for one image or video at a time, with the channels last."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...cuda.channels_last import channels_first, channels_last
from ..layers import own_forward
from ..traced import TracedFamily
from .caches import Caches, Kept, lent

_CROP = 64


@dataclass(frozen=True)
class Vae(TracedFamily):
    """Attentions stay the host's. diffusers puts the model's name before each of `classes`."""

    settings: tuple[str, ...] = ("_padding", "_reversed_padding_repeated_twice")
    channels_last: bool = True
    example_elements: int | None = 1 << 24
    rank: int = 5
    least_side: int = 4
    any_chunk: bool = False
    """Whether the length of a chunk follows the video's. Else there are few, and each gets plans of its own."""

    def find_blocks(self, network: nn.Module) -> dict[str, nn.Module]:
        return dict(self._blocks_in(network, ""))

    def enter(self, run: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        names = _parameters(type(block).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        x, caches = given.pop(names[0]), Caches(block, given)
        if x.ndim != self.rank or not x.numel() or min(x.shape[-2:]) < self.least_side or not caches.are_known:
            return own_forward(block, *args, **kwargs)
        whole = x, tuple(sorted((name, value) for name, value in given.items() if value is not None)), caches.take()
        results = [run(block, *self._map(functools.partial(_item, at), whole)) for at in range(len(x))]
        result, kept = self._map(lambda *items: channels_first(torch.cat(items) if items[1:] else items[0]), *results)
        caches.put(kept)
        return result

    def forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, rest, kept = self._map(channels_first, args)
        after: list[Kept] = []
        with lent(block, kept, after) as caches:
            result = own_forward(block, x, **dict.fromkeys(_required(type(block).forward)) | dict(rest), **caches)
        return self._map(channels_last, (result, after[0]))

    def crop(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return an image's corner. A whole one's check would take several times the memory of decoding it."""
        x, *rest = args
        return (x[:, :_CROP, :_CROP], *rest) if self.rank == 4 and max(x.shape[1:3]) > _CROP else None

    def open_axes(self, place: int) -> tuple[int, ...] | None:
        return tuple(range(1 if self.any_chunk and place == 0 else self.rank - 3, self.rank - 1))

    def _blocks_in(self, parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if re.sub("^(Wan|QwenImage|LTX2Video)", "", type(child).__name__) in self.classes:
                yield prefix + name, child
            elif not re.search("Attention|Attn", type(child).__name__):
                yield from self._blocks_in(child, f"{prefix}{name}.")

    def _map(self, function: Callable[..., Tensor], *trees: Any) -> Any:
        """Apply a function to the images or videos in nested tuples."""
        if type(trees[0]) is tuple:
            return tuple(self._map(function, *items) for items in zip(*trees, strict=True))
        return function(*trees) if isinstance(trees[0], Tensor) and trees[0].ndim == self.rank else trees[0]


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


@functools.cache
def _required(forward: Callable[..., Any]) -> list[str]:
    """Return the parameters after the input that have no default, and so must be given even if they are None."""
    found = list(inspect.signature(forward).parameters.values())[2:]
    return [each.name for each in found if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]


def _item(at: int, batch: Tensor) -> Tensor:
    return channels_last(batch[at : at + 1] if len(batch) > 1 else batch)


_image_vae = functools.partial(Vae, rank=4, least_side=2)
LDM_VAE = _image_vae(
    name="ldm-vae",
    classes=("ResnetBlock", "Upsample", "Downsample", "Conv2d", "GroupNorm"),
    fused_paths=("fused_norm",),
)
DIFFUSERS_VAE = _image_vae(
    name="diffusers-vae", classes=("ResnetBlock2D", "Upsample2D", "Downsample2D", "Conv2d", "GroupNorm")
)
WAN_VAE = Vae(
    name="wan-vae",
    classes=("ResidualBlock", "Resample", "CausalConv3d", "RMS_norm", "DupUp3D", "AvgDown3D"),
    slice_budgets=("STRIP_ELEMS",),
)
LTX_VAE = Vae(
    name="ltx-vae",
    network="comfy.ldm.lightricks.vae.causal_video_autoencoder.Encoder",
    classes=("ResnetBlock3D", "DepthToSpaceUpsample", "SpaceToDepthDownsample", "CausalConv3d", "PixelNorm"),
    any_chunk=True,
)
LTX2_VAE = Vae(
    name="diffusers-ltx2-vae",
    classes=("ResnetBlock3d", "Upsampler3d", "Downsampler3d", "CausalConv3d", "PerChannelRMSNorm"),
    any_chunk=True,
)
