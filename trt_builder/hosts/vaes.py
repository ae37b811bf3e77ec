"""What the hosts' VAEs share: two halves, whose calls have no prompt."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from ..core.records import to_json
from ..runtime.accelerator import Accelerator
from ..runtime.call import Call, PureCall

Forward = Callable[[Tensor], Any]
HALVES = "decoder", "encoder"
_PIXELS_PER_CELL = {"decoder": PIXELS_PER_LATENT, "encoder": 1}
# Above this, launching kernels is a small share of the time, and a graph would hold gigabytes.
_MAX_GRAPH_PIXELS = 512 * 768


def image_size(half: str, x: Tensor) -> CallShape:
    height, width = (side * _PIXELS_PER_CELL[half] for side in x.shape[-2:])
    return CallShape(1, width, height, USUAL_TOKENS)


def meta_image(network: Any, half: str, shape: CallShape) -> Tensor:
    """Return the input of a half that is on the meta device."""
    first, cell = network.conv_in, _PIXELS_PER_CELL[half]
    return first.weight.new_empty(1, first.in_channels, shape.height // cell, shape.width // cell)


def run_half(
    accelerator: Accelerator, half: str, forward: Forward, x: Tensor, weights: Hashable = None, is_pure: bool = False
) -> Any:
    """Run a half on `x`, which may lie in RAM. No single block gets a CUDA graph."""
    network, work, size = accelerator.network, functools.partial(forward, x), image_size(half, x)
    if x.ndim > 4 or len(x) > 1:  # A trial compares calls of one length.
        size = replace(size, extras=to_json({"input": x.shape}))
    facts: Any = {"device": network.device, "dtype": getattr(torch, network.dtype), "weights": weights}
    pure = PureCall(forward, x, size.width * size.height <= _MAX_GRAPH_PIXELS) if is_pure else None
    return accelerator.run(Call(original=work, shape=size, allows_graphs=False, pure=pure, **facts))


def run_each_image(accelerator: Accelerator, half: str, forward: Forward, x: Tensor, weights: Hashable = None) -> Any:
    """Run an image VAE's half on one image at a time, which bounds its memory. `forward` is the host's own."""
    results = [run_half(accelerator, half, forward, image, weights, is_pure=True) for image in x.split(1)]
    return torch.cat(results) if results[1:] else results[0]
