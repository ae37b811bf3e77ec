"""The classes of diffusers' that are known by name."""

from collections.abc import Collection
from typing import Any

from ...models.vae.families import LTX2_VAE, WAN_VAE

UNETS = "UNet2DConditionModel", "ControlNetModel"
IMAGE_VAES = "AutoencoderKL", "AutoencoderKLFlux2"
VIDEO_VAES = {"AutoencoderKLWan": WAN_VAE, "AutoencoderKLQwenImage": WAN_VAE, "AutoencoderKLLTX2Video": LTX2_VAE}
VAES = *IMAGE_VAES, *VIDEO_VAES


def base_of(network: Any, names: Collection[str]) -> Any:
    """Return the class of diffusers' with one of these names that a network is an instance of, if any."""
    own = (kind for kind in type(network).__mro__ if kind.__module__.startswith("diffusers."))
    return next((kind for kind in own if kind.__name__ in names), None)
