"""Random weights and inputs that keep activations at a realistic scale, for checks, the demo and the benchmark."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_NEAR_ONE = "weight", "weight_scale", "input_scale", "pre_quant_scale"


def weights_on_meta() -> Any:
    """Meanwhile, new layers have no weights. Some constructors compute with their small tables, which stay real."""

    def without_values(layer: nn.Module, name: str, weight: Tensor) -> Any:
        return nn.Parameter(weight.to("meta"), requires_grad=False)

    return nn.modules.module.register_module_parameter_registration_hook(without_values)


def seed_weights(module: M, device: torch.device, seed: int = 0) -> M:
    """Replace every parameter, also those on the meta device and those that start as zeros."""
    generator = torch.Generator(device).manual_seed(seed)
    for layer in module.modules():
        by_format: dict[str, Tensor] = getattr(layer, "seeded_weights", lambda generator: {})(generator)
        for name, old in list(layer.named_parameters(recurse=False)):
            if (noise := by_format.get(name)) is None:
                noise = torch.randn(old.shape, generator=generator, device=device)
                if old.ndim > 1:
                    noise *= old.shape[1:].numel() ** -0.5
                else:
                    noise = 1 + 0.1 * noise if name in _NEAR_ONE else 0.05 * noise
            setattr(layer, name, nn.Parameter(noise.to(old.dtype), requires_grad=False))
    return module


def on_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def seeded_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    if not dtype.is_floating_point:  # A mask that hides nothing, or an index.
        return torch.full(shape, dtype == torch.bool, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)
