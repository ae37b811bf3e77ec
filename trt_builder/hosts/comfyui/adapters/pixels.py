"""ComfyUI passes over a VAE's pixels several times in RAM, which can take as long as the VAE. We use the card."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....core.overrides import replaced
from ....cuda.downloads import downloaded
from ..weights.memory import give_way

_HOSTS = "comfy.sd"
# For each value of the result: the decoder's own, and ComfyUI's two copies in float32.
_FINISHING_BYTES = 10
_PIECE_BYTES = 16 << 20
_MOST_OF_FREE = 1 / 16
"""ComfyUI brings some encoders a video in chunks. A longer one than this stays in RAM."""


@functools.cache
def with_pixels_on_the_card(base: Any) -> type:
    """Return a subclass of a VAE's class, which gives the same values. Another pack's class stays as it is."""
    if base.__module__ != _HOSTS:
        return base

    def decode(vae: Any, *args: Any, **kwargs: Any) -> Any:
        outside, needed = vae.output_device, _decoding_bytes(vae, args[0].shape) if args else 0
        give_way(vae.patcher, needed)
        if not (needed and _can_finish_on_the_card(vae, args[0].shape, needed)):
            return base.decode(vae, *args, **kwargs)
        with replaced(vae, output_device=vae.device, trt_builder_output=outside):
            return downloaded(base.decode(vae, *args, **kwargs), outside)

    def encode(vae: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(vae.process_input, "__module__", None) != _HOSTS:  # Those treat each value by itself.
            return base.encode(vae, *args, **kwargs)
        with replaced(vae, process_input=functools.partial(_prepared, vae, vae.process_input)):
            return base.encode(vae, *args, **kwargs)

    def in_tiles(name: str) -> Callable[..., Any]:
        def run(vae: Any, *args: Any, **kwargs: Any) -> Any:
            """ComfyUI turns to tiles when the card is full. Neither those nor the whole result may then go there."""
            vae.output_device = vars(vae).get("trt_builder_output", vae.output_device)
            return getattr(base, name)(vae, *args, **kwargs)

        return run

    tiled = {name: in_tiles(name) for name in dir(base) if "decode_tiled" in name}
    return type(base.__name__, (base,), {"decode": decode, "encode": encode, **tiled})


def _decoding_bytes(vae: Any, latent: torch.Size) -> float:
    """Return ComfyUI's estimate for an image or a video, and 0 for anything else."""
    return vae.memory_used_decode(latent, vae.vae_dtype) if len(latent) == 2 + vae.latent_dim > 3 else 0


def _can_finish_on_the_card(vae: Any, latent: torch.Size, needed: float) -> bool:
    """Tell whether the passes fit in what the decoder has freed."""
    if latent[0] != 1 or getattr(vae.first_stage_model, "comfy_has_chunked_io", False):
        return False
    pixels = math.prod(latent[2:]) * vae.spacial_compression_decode() ** 2 * (vae.temporal_compression_decode() or 1)
    return 4 * _FINISHING_BYTES * vae.output_channels * pixels <= needed


def _prepared(vae: Any, process: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """Return what `process` makes of the pixels, on the card and as the encoder takes it."""
    size = pixels.numel() * vae.vae_dtype.itemsize
    if not 0 < size <= _MOST_OF_FREE * vae.patcher.get_free_memory(vae.device):
        return process(pixels)
    result = torch.empty_like(pixels, device=vae.device, dtype=vae.vae_dtype)
    axis = max(range(pixels.ndim), key=lambda at: pixels.stride(at) * (pixels.shape[at] > 1))
    count = math.ceil(pixels.nbytes / _PIECE_BYTES)
    for target, piece in zip(result.chunk(count, axis), pixels.chunk(count, axis), strict=True):
        target.copy_(process(piece.to(vae.device)))
    return result
