"""Nodes for the tests' ComfyUI that stand in for its loaders. They give small seeded networks, by a file's name."""

import json
import re
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comfy.sd
import torch
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.text_encoders import flux, krea2, llama, lt, minimax, qwen3vl, qwen_image, wan, z_image
from small_models import WIDTH, noise
from zoo import ZOO

from trt_builder.bench.fixtures import comfyui_stages, comfyui_unets
from trt_builder.bench.fixtures.comfyui_vaes import as_trained, seeded_vae
from trt_builder.weights.seeded import seed_weights

CPU = torch.device("cpu")
MODELS = {
    "h3": ("MiniMax H3", {}),
    "ltx": ("LTX-2", {}),
    "qwen_image_2.1": ("Qwen-Image 2.1", {}),
    "z_image": ("Z-Image", {}),
    "wan": ("Wan from an image", {}),
    "krea2": ("Krea 2", {"txtdim": WIDTH}),
    "edit_2509": ("Qwen-Image-Edit", {}),
    "edit_2511": ("Qwen-Image-Edit 2511", {}),
    "flux2": ("Flux.2", {"context_in_dim": 3 * WIDTH}),
}
_LLAMA = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 3}
_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "depth": 2, "deepstack_visual_indexes": [0]}
_CONFIGS = "Qwen3_4B", "Qwen3VL_4B", "Qwen3VL_8B", "Qwen3VL_32B", "Qwen25_7BVLI_", "Gemma3_12B_", "Mistral3Small24B"
_NARROWED = {f"{llama.__name__}:{name}Config": _LLAMA for name in _CONFIGS} | {
    "comfy.text_encoders.qwen_vl:Qwen2VLVisionTransformer": {"hidden_size": 64, "num_heads": 2, "num_layers": 2},
    f"{lt.__name__}:LTXAVTEModel": {"video_projection_dim": WIDTH},
    f"{flux.__name__}:Mistral3_24BModel": {"layer": [0, 1, 2]},
}


def by_name(table, file):
    return next(value for pattern, value in table.items() if re.search(pattern, file))


def by_bytes(key):
    """A tokenizer in place of those whose vocabulary comes in the weights' file."""
    split = {"tokenize_with_weights": lambda text, *_, **__: {key: [[(3 + x, 1.0) for x in text.encode()[:40] + b"."]]}}
    return lambda **_: types.SimpleNamespace(**split)


def model(file):
    name, changes = by_name(MODELS, file)
    return replace(ZOO[name], config=ZOO[name].config | changes).load()


def clip(file):
    encoders = {
        "qwen_3_4b": (z_image.te(), z_image.ZImageTokenizer),
        "qwen3vl_4b": (krea2.te(), krea2.Krea2Tokenizer),
        "qwen3vl_32b": (minimax.te(), minimax.MiniMaxH3Tokenizer),
        "qwen_2.5_vl": (qwen_image.te(), qwen_image.QwenImageTokenizer),
        "umt5": (wan.te(), by_bytes("umt5xxl")),
        "mistral": (flux.flux2_te(), by_bytes("mistral3_24b")),
        "gemma": (lt.ltxav_te(), by_bytes("gemma3_12b")),
    }
    if "qwen3vl_8b" in file or "qwen_image_2.1" in file:
        from comfy.text_encoders import qwen_image21

        encoders = {"": (qwen_image21.te(), qwen_image21.QwenImage21Tokenizer)}
    kind, tokenizer = by_name(encoders, file)
    t5 = {"d_model": WIDTH, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 2, "vocab_size": 300}
    with (
        comfyui_stages.with_arguments(_NARROWED),
        mock.patch.dict(qwen3vl.QWEN3VL_VISION, dict.fromkeys(qwen3vl.QWEN3VL_VISION, _TOWER)),
        mock.patch.dict(llama.GEMMA3_VISION_CONFIG, hidden_size=32, intermediate_size=32, num_hidden_layers=1),
        mock.patch.object(krea2, "KREA2_TAP_LAYERS", [1, 2]),
    ):
        target = types.SimpleNamespace(clip=kind, tokenizer=tokenizer, params={})
        made = comfy.sd.CLIP(
            target, model_options={"model_name": "umt5xxl", "umt5xxl_model_config": t5} if "umt5" in file else {}
        )
    seed_weights(made.cond_stage_model, CPU)
    return made


def stage(name):
    with tempfile.TemporaryDirectory() as folder:
        return comfyui_stages.STAGES[name].loaded(Path(folder, "weights.safetensors"), small=True)


def ltx_audio_vae():
    layers = {"double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2}
    layers |= {"ch": 8, "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "norm_type": "pixel"}
    layers |= {"mid_block_add_attention": False, "causality_axis": "height"}
    vocoder = {"upsample_initial_channel": 16, "upsample_rates": [16, 10], "upsample_kernel_sizes": [16, 10]}
    vocoder |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}
    metadata = {"config": json.dumps({"audio_vae": {"model": {"params": {"ddconfig": layers}}}, "vocoder": vocoder})}
    weights = seed_weights(AudioVAE(metadata), CPU).state_dict()
    return comfy.sd.VAE(sd={name: as_trained(name, x) for name, x in weights.items()}, metadata=metadata)


def vae(file):
    up, level = ["compress_all", {"residual": True, "multiplier": 2}], ["res_x", {"num_layers": 1}]
    down = ["compress_all_res", {"multiplier": 2}]
    ltx = {"decoder_blocks": [up, up, up, level], "encoder_blocks": [level, down, down, down]}
    makers = {
        "h3_audio": lambda: stage("h3-audio-vae"),
        "h3": lambda: stage("h3-vae"),
        "ltx.*audio": ltx_audio_vae,
        "ltx-2.5": lambda: stage("ltx25-vae"),
        "ltx": lambda: seeded_vae("ltx", **ltx, decoder_base_channels=16, encoder_base_channels=16),
        "qwen_image_2.1": lambda: seeded_vae("qwen21", dim=8, dec_dim=8),
        "wan|qwen": lambda: seeded_vae("wan21", dim=8),
        "small_decoder": lambda: seeded_vae("flux2"),
        "ae": lambda: seeded_vae("flux"),
    }
    return by_name(makers, file)()


def with_lora(model, clip=None):
    lora = comfyui_unets.lora_weights(model.model.diffusion_model, 5)
    return comfy.sd.load_lora_for_models(model, None, lora, 0.5, 0)[0], clip


LOADERS = {
    "UNETLoader": ("MODEL", lambda file: [model(file)]),
    "CLIPLoader": ("CLIP", lambda file: [clip(file)]),
    "LTXAVTextEncoderLoader": ("CLIP", lambda file: [clip("gemma")]),
    "VAELoader": ("VAE", lambda file: [vae(file)]),
    "LTXVAudioVAELoader": ("VAE", lambda file: [ltx_audio_vae()]),
    "CheckpointLoaderSimple": ("MODEL CLIP VAE", lambda file: [model(file), None, vae(file)]),
    "LatentUpscaleModelLoader": ("LATENT_UPSCALE_MODEL", lambda file: [stage("ltx-upscaler")]),
    "LoraLoaderModelOnly": ("MODEL", lambda file, model: with_lora(model)[:1]),
    "LoraLoader": ("MODEL CLIP", lambda file, model, clip: with_lora(model, clip)),
    "LoadImage": ("IMAGE MASK", lambda file: [noise(1, 64, 64, 3).sigmoid(), torch.zeros(1, 64, 64)]),
}


class Seeded:
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"file": ("STRING",)}, "optional": {"model": ("MODEL",), "clip": ("CLIP",)}}

    @classmethod
    def IS_CHANGED(cls, **inputs):
        return float("nan")  # So that the same prompt runs again.

    def run(self, **inputs):
        return tuple(LOADERS[type(self).__name__][1](**inputs))


class ShowValues:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"decoded": ("*",)}}

    def run(self, decoded):
        values = (decoded["waveform"] if isinstance(decoded, dict) else decoded).flatten()
        return {"ui": {"values": values[:: len(values) // 2000 | 1].tolist()}}


NODE_CLASS_MAPPINGS = {"ShowValues": ShowValues} | {
    f"Seeded{name}": type(name, (Seeded,), {"RETURN_TYPES": tuple(kinds.split())})
    for name, (kinds, _) in LOADERS.items()
}
