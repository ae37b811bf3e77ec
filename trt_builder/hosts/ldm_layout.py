"""What the UNets of ComfyUI, WebUI and Forge share: the names in their configuration, and their first four inputs."""

from typing import Any

import torch
from torch import Tensor

from ..core.host import Architecture
from ..core.profiles import PIXELS_PER_LATENT, CallShape


def meta_inputs(architecture: Architecture, shape: CallShape) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the latent, the timestep, the prompt and the label."""
    config, label = architecture.config, None

    def empty(*size: int) -> Tensor:
        return torch.empty(shape.batch, *size, dtype=getattr(torch, architecture.dtype), device="meta")

    if (classes := config.get("num_classes")) is not None:
        label = empty().long() if isinstance(classes, int) else empty(config["adm_in_channels"])
    latent = empty(config["in_channels"], shape.height // PIXELS_PER_LATENT, shape.width // PIXELS_PER_LATENT)
    return latent, empty().float(), empty(shape.tokens, prompt_width(config)), label


def prompt_width(config: dict[str, Any]) -> int:
    """Return the prompt's width. `sgm` may list it once for each transformer block."""
    width = config["context_dim"]
    return width[0] if isinstance(width, list) else width
