"""diffusers' networks without weights, for the build process."""

from typing import Any

import torch
from torch import Tensor, nn

from ...core.host import Architecture, Host
from ...core.profiles import PIXELS_PER_LATENT, CallShape
from ...models.unet.int8_layers import arguments_of
from ...weights.formats import DIFFUSERS_GGUF, formats_in
from ...weights.seeded import weights_on_meta
from ..config import network_class
from ..vaes import meta_image
from . import own_code
from .host import adopt_gguf


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings

    def host(self) -> Host:
        return own_code.host_from(self._settings)

    def network(self, architecture: Architecture) -> nn.Module:
        import diffusers
        from diffusers import AutoencoderKL, UNet2DConditionModel

        if DIFFUSERS_GGUF in formats_in(architecture):
            adopt_gguf()
        if "code" in architecture.config:
            return own_code.blocks_from(self._settings)
        if name := architecture.config.get("network"):
            with weights_on_meta():
                network = network_class(getattr(diffusers, name, None), name)(**architecture.config["arguments"])
            half = architecture.config.get("half")
            return nn.Module.to(getattr(network, half) if half else network, "meta").eval()
        config = arguments_of(architecture)
        half = config.pop("half", None)
        with torch.device("meta"):
            network = getattr(AutoencoderKL(**config), half) if half else UNet2DConditionModel(**config)
        return nn.Module.to(network, getattr(torch, architecture.dtype)).eval().requires_grad_(False)

    @staticmethod
    def can_share_halves(network: Any) -> bool:
        if (config := getattr(network, "config", None)) is None:
            return False
        plain = set(config.down_block_types) <= {"CrossAttnDownBlock2D", "DownBlock2D"}
        extras = config.addition_embed_type, network.class_embedding, config.time_cond_proj_dim
        return plain and "CrossAttnDownBlock2D" in config.down_block_types and all(x is None for x in extras)

    def call(self, network: Any, architecture: Architecture, shape: CallShape) -> Any:
        if half := architecture.config.get("half"):
            return network(meta_image(network, half, shape))
        config = network.config

        def empty(*size: int) -> Tensor:
            return torch.empty(shape.batch, *size, dtype=network.dtype, device="meta")

        extra: dict[str, Any] = {}
        if config.addition_embed_type == "text_time":
            # The pooled prompt and the sizes are concatenated, so only the sum of their widths matters.
            pooled = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
            extra["added_cond_kwargs"] = {"text_embeds": empty(pooled), "time_ids": empty(1)}
        if config.class_embed_type == "projection":
            extra["class_labels"] = empty(config.projection_class_embeddings_input_dim)
        elif network.class_embedding is not None:
            extra["class_labels"] = empty().long()
        latent = empty(config.in_channels, shape.height // PIXELS_PER_LATENT, shape.width // PIXELS_PER_LATENT)
        return network(latent, empty(), empty(shape.tokens, config.cross_attention_dim), **extra)
