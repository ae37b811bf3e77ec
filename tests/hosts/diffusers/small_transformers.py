"""diffusers' pipelines with transformers, small and with seeded weights. They take the prompt's embeddings."""

import diffusers
import torch
from machine import DEVICE, DTYPE
from small_pipelines import encoder, vae

from trt_builder.bench.fixtures import diffusers_pipelines as seeded
from trt_builder.weights.seeded import seeded_tensor

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 2}
JOINT = HEADS | {"joint_attention_dim": 32, "in_channels": 16}
FLUX = JOINT | {"num_single_layers": 2, "axes_dims_rope": (4, 4, 8)}
NO_TEXT = {"text_encoder": None, "tokenizer": None}
VIDEO_VAE = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
VIDEO_VAE |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}


def model(name, config, seed=0):
    return seeded.model(name, config, DEVICE, DTYPE, seed)


def pipeline(name, **parts):
    made = getattr(diffusers, name)(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts)
    made.set_progress_bar_config(disable=True)
    return made


def flux():
    network = model("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 32})
    text = NO_TEXT | {"text_encoder_2": None, "tokenizer_2": None}
    return pipeline("FluxPipeline", transformer=network, vae=vae(shift_factor=0.0), **text)


def flux2():
    network = model("Flux2Transformer2DModel", FLUX | {"axes_dims_rope": (4,) * 4, "timestep_guidance_channels": 32})
    levels = {"block_out_channels": (32,) * 4, "norm_num_groups": 8, "latent_channels": 4, "layers_per_block": 1}
    return pipeline("Flux2Pipeline", transformer=network, vae=model("AutoencoderKLFlux2", levels), **NO_TEXT)


def qwen():
    network = model("QwenImageTransformer2DModel", JOINT | {"out_channels": 4, "axes_dims_rope": (8, 4, 4)})
    return pipeline("QwenImagePipeline", transformer=network, vae=model("AutoencoderKLQwenImage", VIDEO_VAE), **NO_TEXT)


def zimage():
    config = {"in_channels": 4, "dim": 48, "n_layers": 2, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 32}
    network = model("ZImageTransformer2DModel", config | {"axes_dims": [8, 4, 4]})
    return pipeline("ZImagePipeline", transformer=network, vae=vae(shift_factor=0.0), **NO_TEXT)


def wan():
    """With two experts, as Wan 2.2."""
    config = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32}
    first, second = (model("WanTransformer3DModel", config, seed) for seed in (0, 1))
    experts = {"transformer": first, "transformer_2": second, "boundary_ratio": 0.7}
    return pipeline("WanPipeline", vae=model("AutoencoderKLWan", VIDEO_VAE), **experts, **NO_TEXT)


def sd3():
    config = JOINT | {"in_channels": 4, "out_channels": 4, "caption_projection_dim": 32, "pooled_projection_dim": 32}
    network = model("SD3Transformer2DModel", config | {"sample_size": 8, "qk_norm": "rms_norm", "num_layers": 3})
    text = {"text_encoder": encoder(16, True), "text_encoder_2": encoder(16, True), "text_encoder_3": None}
    text |= {"tokenizer": seeded.tokenizer(), "tokenizer_2": seeded.tokenizer(), "tokenizer_3": None}
    return pipeline("StableDiffusion3Pipeline", transformer=network, vae=vae(shift_factor=0.0), **text)


def render(pipeline, side=64, tokens=7, **changes):
    def noise(*shape):
        return seeded_tensor(shape, DTYPE, DEVICE, len(shape))

    embeddings = noise(1, tokens, 32)
    by_pipeline = {
        "FluxPipeline": {"pooled_prompt_embeds": noise(1, 32)},
        "QwenImagePipeline": {"prompt_embeds_mask": torch.arange(tokens, device=DEVICE)[None] < tokens - 2},
        "ZImagePipeline": {"prompt_embeds": list(embeddings), "guidance_scale": 0.0},
        "WanPipeline": {"negative_prompt_embeds": -embeddings, "num_frames": 5},
        "StableDiffusion3Pipeline": {"prompt_embeds": None, "prompt": "a cat", "max_sequence_length": tokens},
    }
    given = {"prompt_embeds": embeddings, "width": side, "height": 64, "num_inference_steps": 3}
    given |= {"output_type": "latent", "generator": torch.Generator().manual_seed(1)}
    return pipeline(**given | by_pipeline.get(type(pipeline).__name__, {}) | changes)[0].cpu()
