"""Forge's UNet without weights, for the build process."""

from typing import Any

import torch
from torch import nn

from ...core.host import Architecture, Host
from ...core.profiles import CallShape
from ..ldm_layout import meta_inputs


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        from backend.args import args

        # Forge's memory management must not take the card: the build process only borrows its layers.
        args.always_cpu = args.attention_pytorch = args.disable_xformers = True
        args.cpu = args.use_pytorch_cross_attention = True  # As Neo names them.

    def host(self) -> Host:
        return Host("backend")

    @staticmethod
    def network(architecture: Architecture) -> nn.Module:
        from backend.nn.unet import IntegratedUNet2DConditionModel
        from backend.operations import using_forge_operations

        dtype = getattr(torch, architecture.dtype)
        with torch.device("meta"):
            weights = IntegratedUNet2DConditionModel(**architecture.config).state_dict()
        with using_forge_operations(device="meta", dtype=dtype):
            network = IntegratedUNet2DConditionModel(**architecture.config)
        network.load_state_dict(weights)  # Forge's linear layers get their weights only now.
        return nn.Module.to(network, dtype).eval().requires_grad_(False)

    @staticmethod
    def can_share_halves(network: Any) -> bool:
        return network.num_classes is None

    @staticmethod
    def call(network: Any, architecture: Architecture, shape: CallShape) -> Any:
        return network(*meta_inputs(architecture, shape), None, {})
