"""Checkpoints of the real architectures with seeded random weights, which ComfyUI's own loader takes."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...weights.seeded import seed_weights, seeded_tensor

_ALL = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False}
_SD1 = _ALL | {"model_channels": 320, "context_dim": 768, "num_heads": 8}
_SD2 = _ALL | {"model_channels": 320, "context_dim": 1024, "num_head_channels": 64, "use_linear_in_transformer": True}
_XL = _SD2 | {"context_dim": 2048, "num_classes": "sequential", "adm_in_channels": 2816}
_REFINER = _XL | {"model_channels": 384, "context_dim": 1280, "adm_in_channels": 2560}


def _levels(multipliers: list[int], depths: list[int], middle: int, blocks: int = 2) -> dict[str, Any]:
    return {
        "channel_mult": multipliers,
        "num_res_blocks": blocks,
        "transformer_depth": [depth for depth in depths for _ in range(blocks)],
        "transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)],
        "transformer_depth_middle": middle,
    }


CONFIGS: dict[str, dict[str, Any]] = {
    "sd15": _SD1 | _levels([1, 2, 4, 4], [1, 1, 1, 0], 1),
    "sd21": _SD2 | _levels([1, 2, 4, 4], [1, 1, 1, 0], 1),
    "sdxl": _XL | _levels([1, 2, 4], [0, 2, 10], 10),
    "refiner": _REFINER | _levels([1, 2, 4, 4], [0, 4, 4, 0], 4),
    # The least that the loader still detects as SD 1.x.
    "small": _SD1 | _levels([1, 1], [1, 0], -1, blocks=1),
}


def _operations() -> type:
    from comfy.ops import disable_weight_init

    class Operations(disable_weight_init):
        Linear = torch.nn.Linear  # Under dynamic VRAM, the host's own has no weights until a file is loaded.

    return Operations


def empty_unet(config: dict[str, Any]) -> torch.nn.Module:
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    return UNetModel(**config, dtype=torch.float16, device="meta", operations=_operations())


def empty_controlnet(config: dict[str, Any]) -> torch.nn.Module:
    """For the UNet of `config`."""
    from comfy.cldm.cldm import ControlNet

    return ControlNet(**config, hint_channels=3, dtype=torch.float16, device="meta", operations=_operations())


def controlnet_weights(config: dict[str, Any], device: torch.device, seed: int) -> dict[str, torch.Tensor]:
    weights = seed_weights(empty_controlnet(config), device, seed).state_dict()
    return {name: weight.cpu() for name, weight in weights.items()}


def lora_weights(network: torch.nn.Module, seed: int, strength: float = 0.2) -> dict[str, torch.Tensor]:
    """A LoCon of rank 4 for every linear and convolutional layer of a UNet's blocks."""
    tensors: dict[str, torch.Tensor] = {}
    cpu = torch.device("cpu")
    for name, weight in network.named_parameters():
        if "_blocks." in name and weight.ndim > 1:
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            down = seeded_tensor((4, *weight.shape[1:]), torch.float32, cpu, seed) * weight[0].numel() ** -0.5
            up = seeded_tensor((len(weight), 4, *[1] * (weight.ndim - 2)), torch.float32, cpu, seed + 1) * strength
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
    return tensors


def write_checkpoint(path: Path, config: dict[str, Any], device: torch.device, seed: int = 0) -> None:
    """It has the UNet alone: no text encoder and no VAE."""
    weights = seed_weights(empty_unet(config), device, seed).state_dict(prefix="model.diffusion_model.")
    save_file({name: weight.cpu() for name, weight in weights.items()}, path)


def seeded_conditioning(width: int, seed: int, tokens: int = 77, pooled_width: int = 1280) -> list[list[Any]]:
    """What a text encoder would give."""
    cpu = torch.device("cpu")
    pooled = seeded_tensor((1, pooled_width), torch.float32, cpu, seed)
    return [[seeded_tensor((1, tokens, width), torch.float32, cpu, seed), {"pooled_output": pooled}]]
