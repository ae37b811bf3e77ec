"""Pipelines of the real architectures with seeded random weights: full size for the benchmark, small for the tests."""

import copy
from typing import Any

import torch

from ...weights.seeded import seed_weights, weights_on_meta

_ATTENDING = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")}
_ATTENDING |= {"up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")}
_XL: dict[str, Any] = {"sample_size": 128, "use_linear_projection": True, "addition_embed_type": "text_time"}
_XL |= {"addition_time_embed_dim": 256}

UNETS: dict[str, dict[str, Any]] = {
    "sd15": {"sample_size": 64, "cross_attention_dim": 768},
    "sdxl": _XL
    | _ATTENDING
    | {"block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048}
    | {"transformer_layers_per_block": (1, 2, 10), "projection_class_embeddings_input_dim": 2816},
    "refiner": _XL
    | {name: (*types, "DownBlock2D") if "down" in name else ("UpBlock2D", *types) for name, types in _ATTENDING.items()}
    | {"block_out_channels": (384, 768, 1536, 1536), "attention_head_dim": (6, 12, 24, 24), "cross_attention_dim": 1280}
    | {"transformer_layers_per_block": 4, "projection_class_embeddings_input_dim": 2560},
}
VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
# Width, layers and heads.
CLIP_L, CLIP_G = (768, 12, 12), (1280, 32, 20)


def model(class_name: str, config: dict[str, Any], device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
    import diffusers

    with weights_on_meta():
        empty = getattr(diffusers, class_name)(**config)
    return torch.nn.Module.to(seed_weights(torch.nn.Module.to(empty, dtype), device, seed), device).eval()


def vae(config: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    levels = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return model("AutoencoderKL", levels | config, device, dtype)


def tokenizer() -> Any:
    """Each letter is a token."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=77)


def text_encoder(size: tuple[int, int, int], projects: bool, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    (width, layers, heads), count = size, len(tokenizer())
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width, "vocab_size": count}
    special = {"bos_token_id": count - 2, "eos_token_id": count - 1}
    config = CLIPTextConfig(**sizes, **special, num_hidden_layers=layers, num_attention_heads=heads)
    with device:
        encoder = (CLIPTextModelWithProjection if projects else CLIPTextModel)(config)
    return seed_weights(encoder.to(dtype), device, int(projects)).eval()


def pipeline(unet: Any, autoencoder: Any, first: Any, second: Any = None) -> Any:
    """Of SD 1.x or 2.x with the first text encoder alone, of SDXL with both, and of its refiner with the second."""
    import diffusers

    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    parts = {"unet": unet, "vae": autoencoder, "scheduler": diffusers.EulerDiscreteScheduler(**betas)}
    parts |= {"text_encoder": first, "tokenizer": first and tokenizer()}
    if second is None:
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        made = diffusers.StableDiffusionPipeline(**parts, **unchecked)
    else:
        parts |= {"text_encoder_2": second, "tokenizer_2": tokenizer(), "add_watermarker": False}
        made = (
            diffusers.StableDiffusionXLImg2ImgPipeline(**parts, requires_aesthetics_score=True)
            if first is None
            else diffusers.StableDiffusionXLPipeline(**parts)
        )
    made.set_progress_bar_config(disable=True)
    return made


def for_embeddings(network: Any) -> Any:
    """A pipeline of Flux or Wan with no text encoder and no VAE. Its layers are its own, and share the weights."""
    import diffusers

    own = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    is_flux = isinstance(network, diffusers.FluxTransformer2DModel)
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", *["text_encoder_2", "tokenizer_2"] * is_flux])
    make = diffusers.FluxPipeline if is_flux else diffusers.WanPipeline
    made = make(transformer=own, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **absent)
    made.set_progress_bar_config(disable=True)
    return made


def add_lora(unet: Any) -> None:
    """Of rank 16, on every linear layer of the transformer blocks."""
    from peft import LoraConfig

    layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
    unet.add_adapter(LoraConfig(r=16, lora_alpha=2, target_modules=layers, init_lora_weights=False))
