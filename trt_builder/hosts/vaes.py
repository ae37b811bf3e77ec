"""What the hosts' VAEs share: two halves, whose calls have no prompt."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from ..runtime.accelerator import Accelerator
from ..runtime.call import Call

HALVES = "decoder", "encoder"
_PIXELS_PER_CELL = {"decoder": PIXELS_PER_LATENT, "encoder": 1}


def image_size(half: str, x: Tensor) -> CallShape:
    height, width = (side * _PIXELS_PER_CELL[half] for side in x.shape[-2:])
    return CallShape(1, width, height, USUAL_TOKENS)


def meta_image(network: Any, half: str, shape: CallShape) -> Tensor:
    """Return the input of a half that is on the meta device."""
    first, cell = network.conv_in, _PIXELS_PER_CELL[half]
    return first.weight.new_empty(1, first.in_channels, shape.height // cell, shape.width // cell)


def run_half(accelerator: Accelerator, half: str, work: Callable[[], Any], x: Tensor, weights: Hashable = None) -> Any:
    """Run `work`, which calls a half on `x`, which may lie in RAM. CUDA graphs would hold gigabytes here."""
    network = accelerator.network
    place: Any = {"device": network.device, "dtype": getattr(torch, network.dtype)}
    return accelerator.run(
        Call(original=work, shape=image_size(half, x), weights=weights, allows_graphs=False, **place)
    )
