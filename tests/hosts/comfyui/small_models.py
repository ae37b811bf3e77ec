"""Transformers and video models of the real architectures, small, and how each is sampled."""

from dataclasses import dataclass, field, replace

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from workflow import CPU, as_callback, node, report

from trt_builder.bench.fixtures import comfyui_sampling, comfyui_unets
from trt_builder.bench.fixtures.comfyui_transformers import MODELS, sd3_prompt, seeded_model
from trt_builder.hosts.comfyui.weights.quantizing import int8_state_dict
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seeded_tensor

WIDTH = 64
DTYPE = torch.float16 if ON_GPU else torch.float32
pytest.importorskip("comfy.ldm.flux.model", reason="COMFYUI IS ABSENT. Set COMFYUI_PATH.")


def noise(*shape, seed=3):
    return seeded_tensor(shape, torch.float32, CPU, seed)


@dataclass(frozen=True)
class Small:
    name: str
    config: dict
    channels: int = 16
    frames: int = 1
    cfg: float = 3.0
    tokens: int = 12
    extras: dict = field(default_factory=dict)
    prompt_width: int = WIDTH

    def load(self, dtype=DTYPE, stored=None):
        return seeded_model(self.name, dict(self.config), dtype, stored)

    def build(self, model, **inputs):
        usual = {"width": 64, "height": 64, "frames": self.frames, "prompt_tokens": self.tokens, "wait": True}
        return node("BuildTRTEngine").build(model, **usual | inputs)[1]

    def sample(
        self, model, width=64, height=64, tokens=None, frames=None, images=1, cfg=None, steps=3, on_step=None, **extras
    ):
        frames, size = frames or self.frames, (height // 8, width // 8)
        if self.name == "SVD_img2vid":
            latent, extras = torch.zeros(frames, 4, *size), {"concat_latent_image": noise(1, 4, *size)} | extras
        else:
            over_time = [(frames + 3) // 4] if model.model.latent_format.latent_dimensions == 3 else []
            latent = torch.zeros(images, self.channels, *over_time, *size)
        extras = {"pooled_output": noise(1, WIDTH)} | self.extras | extras
        prompt = 1, tokens or self.tokens, self.prompt_width
        positive, negative = ([[noise(*prompt, seed=seed), extras]] for seed in (1, 2))
        return comfyui_sampling.sample(model, positive, negative, latent, steps, cfg or self.cfg, as_callback(on_step))


def assert_same(sample, fast, model, **request):
    actual = sample(fast, **request)
    assert_ran_on_plans(report(fast))
    assert not report(fast).notes
    assert relative_error(actual, sample(model, **request)) < LATENT_TOLERANCE
    return actual


def _like(model, **changes):
    name, config = MODELS[model]
    return name, config | changes


_TWO_HEADS = {"hidden_size": 64, "num_heads": 2, "axes_dim": [8, 12, 12], "depth": 2, "depth_single_blocks": 2}
FLUX = Small(*_like("flux", **_TWO_HEADS, context_in_dim=WIDTH, vec_in_dim=WIDTH), cfg=1.0)
# As SD 3.5 medium: a block with a second attention, a plain one, and a last one that drops the text.
_MEDIUM = {"depth": 3, "x_block_self_attn_layers": [0], "adm_in_channels": WIDTH, "pos_embed_max_size": 24}
SD3 = Small(*_like("sd35", **_MEDIUM, num_patches=24**2, **sd3_prompt(WIDTH, 3)))
_AURA = {"cond_seq_dim": WIDTH, "dim": 64, "global_conddim": 64, "n_heads": 2, "n_layers": 3, "n_double_layers": 1}
AURAFLOW = Small("AuraFlow", _AURA, channels=4)
WAN = Small(*_like("wan", dim=96, num_heads=2, ffn_dim=128, num_layers=2, text_dim=WIDTH), frames=5)
# ComfyUI's loader takes the heads of these to have 128 channels.
LOADABLE_FLUX = replace(FLUX, config=FLUX.config | {"hidden_size": 128, "num_heads": 1, "axes_dim": [16, 56, 56]})
LOADABLE_WAN = replace(WAN, config=WAN.config | {"dim": 128, "num_heads": 1, "text_dim": 4096}, prompt_width=4096)
WAN_FROM_AN_IMAGE = Small("WAN21_I2V", WAN.config | {"model_type": "i2v", "in_dim": 36}, frames=5)
_OVER_TIME = {"use_temporal_attention": True, "use_temporal_resblock": True, "extra_ff_mix_layer": True}
_OVER_TIME |= {"use_spatial_context": True, "merge_strategy": "learned_with_images", "video_kernel_size": [3, 1, 1]}
_UNET = comfyui_unets.CONFIGS["sd21"] | {
    "model_channels": 64,
    "channel_mult": [1],
    "num_res_blocks": 1,
    "num_heads": -1,
}
_UNET |= {"transformer_depth": [1], "transformer_depth_output": [1, 1], "transformer_depth_middle": -1}
_UNET |= {"in_channels": 8, "context_dim": WIDTH, "num_classes": "sequential", "adm_in_channels": 768}
SVD = Small("SVD_img2vid", _UNET | _OVER_TIME, frames=3, tokens=1)

# No code of ours knows these.
_PIXART = {"image_model": "pixart_sigma", "hidden_size": 64, "depth": 2, "num_heads": 2, "caption_channels": WIDTH}
PIXART = Small("PixArtSigma", _PIXART | {"micro_condition": False, "pe_interpolation": 1}, channels=4)
_QWEN = {"image_model": "qwen_image", "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
QWEN = Small("QwenImage", _QWEN | {"joint_attention_dim": WIDTH, "axes_dims_rope": (8, 12, 12)})
_CHROMA = {"image_model": "chroma", "in_channels": 64, "out_channels": 64}
CHROMA = Small(
    "Chroma",
    {k: v for k, v in (FLUX.config | _CHROMA).items() if k != "guidance_embed"}
    | {"in_dim": 64, "out_dim": 64, "hidden_dim": 64, "n_layers": 2},
)
_SHARED_MODULATION = {"global_modulation": True, "mlp_silu_act": True, "mlp_ratio": 3.0, "ops_bias": False}
_FLUX2 = {"image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [8] * 4}
_FLUX2 |= {"vec_in_dim": None, "txt_ids_dims": [3], "qkv_bias": False, "guidance_embed": False}
FLUX2 = Small("Flux2", FLUX.config | _SHARED_MODULATION | _FLUX2, channels=128, cfg=1.0)
# Its experts' routing reads values in Python.
_HIDREAM = {
    "image_model": "hidream",
    "num_layers": 2,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 2,
}
_HIDREAM |= {"attention_head_dim": 32, "in_channels": 16, "out_channels": 16, "axes_dims_rope": [16, 8, 8]}
_HIDREAM |= {"text_emb_dim": WIDTH, "caption_channels": [WIDTH, WIDTH], "llama_layers": [0, 1, 2, 3]}
HIDREAM = Small("HiDream", _HIDREAM, extras={"conditioning_llama3": noise(1, 4, 12, WIDTH)})


def with_int8_blocks(model):
    """As if it were loaded from what `trt-builder quantize` writes."""
    network, kind = model.model.diffusion_model, model.model.model_config
    tensors, kind.quant_config = int8_state_dict(network), {"mixed_ops": True}
    narrow = kind.get_model({}, device=CPU)
    narrow.diffusion_model.load_state_dict(tensors)
    return type(model)(narrow, model.load_device, model.offload_device)


def block_lora(model):
    tensors = {}
    for name, weight in model.model.named_parameters():
        if "blocks." in name and weight.ndim == 2:
            key = name.removesuffix(".weight")
            tensors[f"{key}.lora_down.weight"] = noise(4, weight.shape[1]) * weight.shape[1] ** -0.5
            tensors[f"{key}.lora_up.weight"] = noise(len(weight), 4, seed=4) * 0.2
    return tensors


def with_block_lora(model, strength=1.0):
    import comfy.sd

    return comfy.sd.load_lora_for_models(model, None, block_lora(model), strength, 0)[0]
