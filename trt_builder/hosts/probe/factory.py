"""The network that the check of the set-up builds."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ...core.host import Architecture, Host
from ...core.profiles import CallShape


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        pass

    def host(self) -> Host:
        return Host("torch")

    def network(self, architecture: Architecture) -> nn.Module:
        """Make the network, with its layers named as `models.unet.probe` has them."""
        with torch.device("meta"):
            layers = OrderedDict(conv_in=nn.Conv2d(8, 64, 3, padding=1), norm_out=nn.GroupNorm(8, 64))
        return nn.Sequential(layers).to(getattr(torch, architecture.dtype)).requires_grad_(False)

    def can_share_halves(self, network: Any) -> bool:
        return False

    def call(self, network: Any, architecture: Architecture, shape: CallShape) -> Any:
        return network(network.conv_in.weight.new_empty(shape.batch, 8, shape.height, shape.width))
