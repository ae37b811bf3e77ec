"""Forge's networks without weights, for the build process."""

import importlib
import sys
from typing import Any

import torch
from torch import nn

from ...core.host import Architecture, Host
from ...core.profiles import CallShape
from ...weights.seeded import weights_on_meta
from ..config import network_class
from ..ldm_layout import meta_inputs
from . import neo


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        from backend.args import args

        # Forge's memory management must not take the card: the build process only borrows its layers.
        args.always_cpu = args.attention_pytorch = args.disable_xformers = True
        args.cpu = args.use_pytorch_cross_attention = True  # As Neo names them.

    def host(self) -> Host:
        import backend.operations  # noqa: F401

        return neo.host() if neo.is_running() else Host("backend")

    @staticmethod
    def network(architecture: Architecture) -> nn.Module:
        from backend.nn.unet import IntegratedUNet2DConditionModel
        from backend.operations import using_forge_operations

        dtype = getattr(torch, architecture.dtype)
        if path := architecture.config.get("network"):
            module, _, name = path.removeprefix("backend.nn.").rpartition(".")
            make = network_class(getattr(importlib.import_module(f"backend.nn.{module}"), name, None), path)
            # Arithmetic fuses with the rest of a plan, where its table for GGUF's 4 bits would be a constant.
            vars(sys.modules["modules_forge.packages.gguf.quick_4bits_ops"])["disable_all_optimizations"] = True
            with weights_on_meta(), using_forge_operations(device="meta", dtype=dtype, manual_cast_enabled=True):
                return make(**architecture.config["arguments"]).to("meta").eval()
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
