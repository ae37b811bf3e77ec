"""ComfyUI's networks without weights, for the build process."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.host import Architecture, Host
from ...core.overrides import replaced
from ...core.profiles import CallShape
from ...models.structure import network_from
from ...models.unet import int8_layers
from ...models.vae.families import LDM_VAE
from ...weights.seeded import weights_on_meta
from ..config import network_class
from ..ldm_layout import meta_inputs
from ..vaes import meta_image
from .adapters.block_calls import meta_arguments
from .adapters.describe_blocks import arguments_of, family_of
from .running import PACKAGES
from .tracing import intercepting
from .weights import format_code


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        from comfy.cli_args import args

        # The host's memory management must not take the card: the build process only borrows its layers.
        args.cpu = args.use_pytorch_cross_attention = True
        self._settings = settings

    def host(self) -> Host:
        return Host(PACKAGES, tracing=_as_in_training, intercepting=intercepting)

    def network(self, architecture: Architecture) -> nn.Module:
        from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
        from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
        from comfy.ops import disable_weight_init, manual_cast

        dtype = getattr(torch, architecture.dtype)
        format_code.load(architecture, self._settings)
        if architecture.is_stage:
            network = network_from(architecture.config["structure"])
        elif path := architecture.config.get("network"):
            module, _, name = path.removeprefix("comfy.").rpartition(".")
            make = network_class(getattr(importlib.import_module(f"comfy.{module}"), name, None), path)
            with weights_on_meta():
                if architecture.is_vae:
                    network = getattr(make(**architecture.config["arguments"]), architecture.config["half"])
                else:
                    network = make(**arguments_of(architecture), dtype=dtype, device="cpu", operations=manual_cast)
            network.to("meta")
        elif architecture.family == LDM_VAE.name:
            config = dict(architecture.config)
            with torch.device("meta"):
                network = {"decoder": Decoder, "encoder": Encoder}[config.pop("half")](**config).to(dtype)
        else:
            config = int8_layers.arguments_of(architecture)
            network = UNetModel(**config, dtype=dtype, device="meta", operations=disable_weight_init)
        return network.eval().requires_grad_(False)

    @staticmethod
    def can_share_halves(network: Any) -> bool:
        return type(network).__name__ == "UNetModel" and network.num_classes is None

    @staticmethod
    def call(network: Any, architecture: Architecture, shape: CallShape) -> Any:
        if architecture.is_vae:
            return network(meta_image(network, architecture.config["half"], shape))
        if family_of(architecture):
            given = meta_arguments(architecture, shape)
            with _as_in_training():
                return network(
                    given.pop("latent"), given.pop("timestep"), **given, control=None, transformer_options={}
                )
        return network(*meta_inputs(architecture, shape), None, {})


@contextmanager
def _as_in_training() -> Iterator[None]:
    """Put ComfyUI into training mode, the only one in which it does without its compiled operations."""
    from comfy import model_management

    with replaced(model_management, in_training=True):
        yield
