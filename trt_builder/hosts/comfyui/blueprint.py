"""ComfyUI's UNet or VAE without weights, for the build process."""

import importlib
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...families.ldm_vae import LDM_VAE
from ...host import Architecture, Host
from ...profiles import PIXELS_PER_LATENT, CallShape


class Blueprint:
    def __init__(self, settings: dict[str, str]) -> None:
        from comfy.cli_args import args

        # The host's memory management must not take the card: the build process only borrows its layers.
        args.cpu = args.use_pytorch_cross_attention = True
        self._settings = settings

    def host(self) -> Host:
        from comfy.ldm.modules import attention

        name = self._settings.get("attention")
        if name == "xformers":  # ComfyUI imports it only when it starts with a GPU.
            with suppress(ImportError):
                importlib.import_module("xformers.ops")
                attention.xformers = importlib.import_module("xformers")
        return Host("comfy", attention=getattr(attention, f"attention_{name}", None), settings=self._settings)

    @staticmethod
    def network(architecture: Architecture) -> nn.Module:
        from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
        from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
        from comfy.ops import disable_weight_init

        dtype = getattr(torch, architecture.dtype)
        if architecture.family == LDM_VAE.name:
            config = dict(architecture.config)
            with torch.device("meta"):
                network = {"decoder": Decoder, "encoder": Encoder}[config.pop("half")](**config).to(dtype)
        else:
            network = UNetModel(**architecture.config, dtype=dtype, device="meta", operations=disable_weight_init)
        return network.eval().requires_grad_(False)

    @staticmethod
    def can_share_halves(network: Any) -> bool:
        return getattr(network, "num_classes", True) is None

    @staticmethod
    def call(network: Any, architecture: Architecture, shape: CallShape) -> Any:
        config = architecture.config

        def empty(*size: int) -> Tensor:
            return torch.empty(shape.batch, *size, dtype=getattr(torch, architecture.dtype), device="meta")

        if architecture.family == LDM_VAE.name:
            cell = PIXELS_PER_LATENT if config["half"] == "decoder" else 1
            return network(empty(network.conv_in.in_channels, shape.height // cell, shape.width // cell))
        label = None
        if network.num_classes is not None:
            label = empty().long() if isinstance(network.num_classes, int) else empty(config["adm_in_channels"])
        latent = empty(config["in_channels"], shape.height // PIXELS_PER_LATENT, shape.width // PIXELS_PER_LATENT)
        return network(latent, empty().float(), empty(shape.tokens, config["context_dim"]), label, None, {})
