"""The UNet of WebUI's `ldm` or `sgm` package without weights, for the build process."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.host import Architecture, Host
from ...core.profiles import CallShape
from ...models.layers import attend
from ..ldm_layout import meta_inputs

PACKAGES = ("ldm", "sgm")


class ModelFactory:
    def __init__(self, settings: dict[str, str]) -> None:
        """`settings` has the folder of each package."""
        self._settings = settings

    def host(self) -> Host:
        return Host(PACKAGES, settings=self._settings)

    def network(self, architecture: Architecture) -> nn.Module:
        """Make the network as WebUI has it under `--precision half`, where it needs no autocast."""
        network = self.as_shipped(architecture)
        network.dtype = dtype = getattr(torch, architecture.dtype)
        network.time_embed.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(dtype))
        for layer in network.modules():
            if isinstance(layer, nn.GroupNorm):
                layer.__class__ = nn.GroupNorm
        return network

    def as_shipped(self, architecture: Architecture) -> Any:
        config = dict(architecture.config)
        model = self._module(config.pop("package"))
        with torch.device("meta"):
            network = model.UNetModel(**config)
        return network.to(getattr(torch, architecture.dtype)).eval().requires_grad_(False)

    @staticmethod
    def can_share_halves(network: Any) -> bool:
        return network.num_classes is None

    @staticmethod
    def call(network: Any, architecture: Architecture, shape: CallShape) -> Any:
        return network(*meta_inputs(architecture, shape))

    def _module(self, package: str) -> Any:
        if package not in sys.modules:
            sys.modules["xformers"] = None  # type: ignore[assignment]
            # These packages' own start-up imports every text encoder and trainer, which takes many seconds.
            for parts in ((), ("modules",), ("modules", "diffusionmodules")):
                bare = types.ModuleType(".".join((package, *parts)))
                bare.__path__ = [str(Path(self._settings[package], *parts))]
                sys.modules[bare.__name__] = bare
        model: Any = importlib.import_module(f"{package}.modules.diffusionmodules.openaimodel")
        # WebUI makes these three changes too, in modules that cannot be imported without starting it.
        model.th, model.timestep_embedding = _Torch(), _timestep_embedding
        importlib.import_module(f"{package}.modules.attention").CrossAttention.forward = _attention
        return model


class _Torch:
    """A `torch` whose `cat` joins a skip connection of any size, so that sides need only be multiples of 8."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def cat(tensors: list[Tensor], dim: int) -> Tensor:
        image, skip = tensors
        fitted = image if image.shape[2:] == skip.shape[2:] else nn.functional.interpolate(image, skip.shape[2:])
        return torch.cat([fitted, skip], dim)


def _timestep_embedding(timesteps: Tensor, width: int, **unused: Any) -> Tensor:
    """Embed timesteps on the card. The packages' own function starts on the CPU, which no CUDA graph can."""
    half = width // 2
    angles = timesteps[:, None].float() * 10000 ** (-torch.arange(half, device=timesteps.device) / half)
    return torch.cat([angles.cos(), angles.sin()], -1)


def _attention(layer: Any, x: Tensor, context: Tensor | None = None, **unused: Any) -> Tensor:
    source = x if context is None else context
    return layer.to_out(attend(layer.to_q(x), layer.to_k(source), layer.to_v(source), layer.heads))
