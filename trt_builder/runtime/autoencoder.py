"""Calls of a VAE's encoder or decoder, which have no prompt and run one image at a time."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..core.lru import keep_recent
from ..core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from .accelerator import Accelerator
from .call import Call

HALVES = "decoder", "encoder"
_MINIATURE_PIXELS, _MAX_SIZES = 256, 64
# Above this, launching kernels is a small share of the time, and a graph would hold gigabytes.
_MAX_GRAPH_PIXELS = 512 * 768


def pixels_per_cell(half: str) -> int:
    """Of the input of the "decoder" or the "encoder"."""
    return PIXELS_PER_LATENT if half == "decoder" else 1


def image_size(half: str, x: Tensor) -> CallShape:
    height, width = (side * pixels_per_cell(half) for side in x.shape[-2:])
    return CallShape(1, width, height, USUAL_TOKENS)


def meta_image(network: Any, half: str, shape: CallShape) -> Tensor:
    """The input of a network on the meta device."""
    first, cell = network.conv_in, pixels_per_cell(half)
    return first.weight.new_empty(shape.batch, first.in_channels, shape.height // cell, shape.width // cell)


def run_each_image(
    accelerator: Accelerator, half: str, forward: Callable[[Tensor], Tensor], x: Tensor, weights: Hashable = None
) -> Tensor:
    size, side = image_size(half, x), _MINIATURE_PIXELS // pixels_per_cell(half)

    def run(image: Tensor) -> Tensor:
        again = size in accelerator.network.sizes_met  # A detailer's crops never come twice.
        keep_recent(accelerator.network.sizes_met, size, None, _MAX_SIZES)
        return accelerator.run(
            Call(
                lambda given: forward(given["latent"]),
                {"latent": image},
                weights,
                size=size,
                worth_a_graph=again and size.width * size.height <= _MAX_GRAPH_PIXELS,
                miniature={"latent": image[:, :, :side, :side]},
            )
        )

    return run(x) if len(x) == 1 else torch.cat([run(image) for image in x.split(1)])


def run_chunks(
    accelerator: Accelerator, half: str, work: Callable[[], Any], x: Tensor, weights: Hashable = None
) -> Any:
    """`work` calls a causal VAE on `x`, which may still lie in RAM."""
    network = accelerator.network
    inputs = {"latent": torch.empty(0, dtype=getattr(torch, network.dtype), device=network.device)}
    return accelerator.run(Call(None, inputs, weights, original=work, size=image_size(half, x), worth_a_graph=False))
