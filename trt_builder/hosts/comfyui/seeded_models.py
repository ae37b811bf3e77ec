"""Transformers and video models of the real architectures with seeded random weights, as ComfyUI loads them."""

from typing import Any

import torch

from ...core.errors import TRTBuilderError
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
_ZIMAGE = {"image_model": "lumina2", "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "n_layers": 30, "qk_norm": True}
_ZIMAGE |= {"in_channels": 16, "patch_size": 2, "cap_feat_dim": 2560, "ffn_dim_multiplier": 8 / 3}
_ZIMAGE |= {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "time_scale": 1000.0}
_ZIMAGE |= {"z_image_modulation": True, "pad_tokens_multiple": 32}
_KLEIN = _FLUX | {"image_model": "flux2", "depth": 5, "depth_single_blocks": 20, "mlp_ratio": 3.0, "patch_size": 1}
_KLEIN |= {"in_channels": 128, "out_channels": 128, "context_in_dim": 7680, "vec_in_dim": None, "guidance_embed": False}
_KLEIN |= {"axes_dim": [32] * 4, "theta": 2000, "txt_ids_dims": [3], "qkv_bias": False, "ops_bias": False}
_KLEIN |= {"global_modulation": True, "mlp_silu_act": True}
_DEPTHS = ("depth_single_blocks", "n_layers", "num_layers", "layers")


def sd3_prompt(width: int, depth: int) -> dict[str, Any]:
    sizes = {"in_features": width, "out_features": 64 * depth}
    return {"context_embedder_config": {"target": "torch.nn.Linear", "params": sizes}}


MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux": ("Flux", _FLUX),
    "sd35": ("SD3", _SD35 | sd3_prompt(4096, 38)),
    "wan": ("WAN21_T2V", _WAN),
    "wan14": ("WAN21_T2V", _WAN | {"in_dim": 36, "dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40}),
    "zimage": ("ZImage", _ZIMAGE),
    "klein": ("Flux2", _KLEIN),
    "qwen": ("QwenImage", {"image_model": "qwen_image", "num_layers": 15}),
    "qwen21": ("QwenImage21", {"image_model": "qwen_image21", "num_layers": 32}),
    "krea2": ("Krea2", {"image_model": "krea2", "layers": 28}),
    "h3": ("MiniMaxH3", {"image_model": "minimax_h3", "num_layers": 50, "adaln_curve_grid": 1025, "time_embed_dim": 8}),
    "ltx2": ("LTXAV", {"image_model": "ltxav", "num_layers": 48}),
}
"""ComfyUI's name for each, and its configuration. Qwen-Image has a quarter of its blocks."""


def cut_to(config: dict[str, Any], blocks: int) -> dict[str, Any]:
    """With at most so many blocks of each kind. SD 3's depth sets its width, and so stays."""
    depths = (*_DEPTHS, "depth") if "depth_single_blocks" in config else _DEPTHS
    return config | {key: min(config[key], blocks) for key in depths if key in config}


def seeded_model(name: str, config: dict[str, Any], dtype: torch.dtype, stored: torch.dtype | None = None) -> Any:
    """The MODEL that Load Diffusion Model gives, with `stored` as its weight_dtype."""
    from comfy import memory_management, model_management, model_patcher, supported_models

    if not hasattr(supported_models, name):
        raise TRTBuilderError(f"This ComfyUI has no {name}. Update it, or set COMFYUI_PATH to a later release.")
    device, kind = model_management.get_torch_device(), getattr(supported_models, name)(config)
    kind.unet_config |= config
    kind.set_inference_dtype(stored or dtype, dtype if stored else None)
    # Under dynamic VRAM, layers would get their weights only from a file.
    with device, replaced(memory_management, aimdo_enabled=False):
        model = kind.get_model({}, device=device)
    for index, buffer in enumerate(model.diffusion_model.buffers()):
        buffer.copy_(0.1 * seeded_tensor(tuple(buffer.shape), buffer.dtype, device, index))
    seed_weights(model.diffusion_model, device)
    return model_patcher.CoreModelPatcher(model.cpu(), device, model_management.unet_offload_device())
