"""Transformers and video models of the real architectures with seeded random weights, as ComfyUI loads them."""

from typing import Any

import torch

from ...weights.seeded import seed_weights, seeded_tensor
from .wrappers import replaced

_FLUX = {"image_model": "flux", "axes_dim": [16, 56, 56], "mlp_ratio": 4.0, "theta": 10000, "qkv_bias": True}
_FLUX |= {"in_channels": 16, "out_channels": 16, "patch_size": 2, "txt_ids_dims": [], "guidance_embed": True}
_FLUX |= {"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38}
_FLUX |= {"context_in_dim": 4096, "vec_in_dim": 768}
_SD35 = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "depth": 38, "qk_norm": "rms", "input_size": None}
_SD35 |= {"adm_in_channels": 2048, "pos_embed_max_size": 192, "num_patches": 192**2, "pos_embed_scaling_factor": None}
_WAN = {"image_model": "wan2.1", "model_type": "t2v", "in_dim": 16, "out_dim": 16}
_WAN |= {"dim": 1536, "num_heads": 12, "ffn_dim": 8960, "num_layers": 30}


def sd3_prompt(width: int, depth: int) -> dict[str, Any]:
    sizes = {"in_features": width, "out_features": 64 * depth}
    return {"context_embedder_config": {"target": "torch.nn.Linear", "params": sizes}}


MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux": ("Flux", _FLUX),
    "sd35": ("SD3", _SD35 | sd3_prompt(4096, 38)),
    "wan": ("WAN21_T2V", _WAN),
}
"""Flux dev, SD 3.5 large and Wan 1.3B: ComfyUI's name for each, and its configuration."""


def as_the_host_takes_it(config: dict[str, Any]) -> dict[str, Any]:
    """Flux in ComfyUI 0.3 refuses a setting that later releases require."""
    from comfy.ldm.flux.model import FluxParams

    return {key: value for key, value in config.items() if key != "txt_ids_dims" or key in FluxParams.__annotations__}


def seeded_model(name: str, config: dict[str, Any], dtype: torch.dtype, stored: torch.dtype | None = None) -> Any:
    """The MODEL that Load Diffusion Model gives, with `stored` as its weight_dtype."""
    import comfy
    from comfy import model_management, model_patcher, supported_models

    config = as_the_host_takes_it(config)
    device, kind = model_management.get_torch_device(), getattr(supported_models, name)(config)
    kind.unet_config |= config
    kind.set_inference_dtype(stored or dtype, dtype if stored else None)
    # Under dynamic VRAM, layers would get their weights only from a file.
    with device, replaced(getattr(comfy, "memory_management", kind), aimdo_enabled=False):
        model = kind.get_model({}, device=device)
    for index, buffer in enumerate(model.diffusion_model.buffers()):
        buffer.copy_(0.1 * seeded_tensor(tuple(buffer.shape), buffer.dtype, device, index))
    seed_weights(model.diffusion_model, device)
    patcher = getattr(model_patcher, "CoreModelPatcher", model_patcher.ModelPatcher)
    return patcher(model.cpu(), device, model_management.unet_offload_device())
