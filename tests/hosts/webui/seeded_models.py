"""Writes small checkpoints, a LoRA and a hypernetwork with seeded weights. It runs in the host's own Python."""

import inspect
import json
import runpy
import sys
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel
from transformers.models.clip.tokenization_clip import bytes_to_unicode

seed_weights = runpy.run_path(str(Path(__file__).parents[3] / "trt_builder/weights/seeded.py"))["seed_weights"]

# The least that Forge still detects as SD 1.x.
UNET = {"in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": [1, 1], "num_res_blocks": 1}
UNET |= {"num_heads": 8, "context_dim": 768, "use_spatial_transformer": True}
VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 1}


def weights(prefix, module, seed=0):
    seeded = seed_weights(module, torch.device("cpu"), seed).state_dict(prefix=prefix)
    return {name: value.half() if value.is_floating_point() else value for name, value in seeded.items()}


def for_forge(root, folder):
    sys.path[:0] = [str(root), str(root / "packages_3rdparty"), str(root / "modules_forge/packages")]
    sys.argv[1:] = ["--always-cpu", "--cpu"]
    from backend.nn.cnets.cldm import ControlNet
    from backend.nn.unet import IntegratedUNet2DConditionModel
    from backend.nn.vae import IntegratedAutoencoderKL

    configs = root / "backend/huggingface/runwayml/stable-diffusion-v1-5"
    rest = weights("first_stage_model.", IntegratedAutoencoderKL.from_config(str(configs / "vae")))
    clip = CLIPTextModel(CLIPTextConfig.from_pretrained(configs / "text_encoder"))
    rest |= weights("cond_stage_model.transformer.", clip)
    depths = {"transformer_depth": [1, 0], "transformer_depth_output": [1, 1, 0, 0], "transformer_depth_middle": 1}
    shared = {name: value for name, value in (UNET | depths).items() if name != "out_channels"}
    (folder.parent / "ControlNet").mkdir()
    shared |= {"hint_width": 16} if "hint_width" in inspect.signature(ControlNet).parameters else {}
    save_file(weights("", ControlNet(**shared, hint_channels=3), 7), folder.parent / "ControlNet/seeded.safetensors")
    for seed, (name, channels) in enumerate({"small": 4, "other": 4, "inpainting": 9}.items()):
        unet = IntegratedUNet2DConditionModel(**UNET | depths | {"in_channels": channels})
        save_file(rest | weights("model.diffusion_model.", unet, seed), folder / f"{name}.safetensors")
    return unet


def for_webui(root, folder):
    repositories = root / "repositories"
    sys.path[:0] = [str(repositories / "stable-diffusion-stability-ai"), str(repositories / "generative-models")]
    from ldm.models.autoencoder import AutoencoderKL
    from ldm.util import instantiate_from_config

    clip, clip_folder = small_clip(folder.parent / "clip"), str(folder.parent / "clip")

    def write(name, seed, source, unet_key, changes, clip_prefix):
        config = yaml.safe_load(source.read_text())
        settings = config["model"]["params"]
        settings[unet_key]["params"] |= UNET | {"attention_resolutions": [1], "transformer_depth": 1} | changes
        vae = settings["first_stage_config"]["params"]
        vae["ddconfig"] |= VAE | {"attn_type": "vanilla"}
        if "conditioner_config" in settings:
            text, _, *sizes = settings["conditioner_config"]["params"]["emb_models"]
            text["params"] = {"version": clip_folder}
            settings["conditioner_config"]["params"]["emb_models"] = [text, *sizes]
        else:
            settings["cond_stage_config"]["params"] = {"version": clip_folder}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
        unet = instantiate_from_config(settings[unet_key])
        tensors = weights("model.diffusion_model.", unet, seed) | weights(clip_prefix, clip)
        save_file(tensors | weights("first_stage_model.", AutoencoderKL(**vae)), folder / f"{name}.safetensors")
        return unet

    xl = {"adm_in_channels": 1536, "num_heads": -1, "transformer_depth": 2}
    source = repositories / "generative-models/configs/inference/sd_xl_base.yaml"
    write("xl", 3, source, "network_config", xl, "conditioner.embedders.0.transformer.")
    prefix = "cond_stage_model.transformer."
    write("inpainting", 2, root / "configs/v1-inpainting-inference.yaml", "unet_config", {"in_channels": 9}, prefix)
    write("other", 1, root / "configs/v1-inference.yaml", "unet_config", {}, prefix)
    return write("small", 0, root / "configs/v1-inference.yaml", "unet_config", {}, prefix)


def small_clip(folder):
    """One layer, and a vocabulary in which each letter is a token."""
    letters = list(bytes_to_unicode().values())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": 768, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 12}
    clip = CLIPTextModel(CLIPTextConfig(vocab_size=len(tokens), **sizes))
    clip.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return clip


def write_lora(unet, path):
    tensors = {}
    for name, weight in unet.named_parameters():
        if "_blocks." in name and weight.ndim > 1 and not name.startswith("input_blocks.0."):
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = torch.randn(4, *weight.shape[1:]) * weight[0].numel() ** -0.5
            tensors[f"{key}.lora_up.weight"] = torch.randn(len(weight), 4, *[1] * (weight.ndim - 2)) * 0.2
    save_file(tensors, path)


def write_hypernetwork(path):
    layers = {"linear.0.weight": (768, 768), "linear.0.bias": (768,)}
    pair = tuple({name: torch.randn(shape) * 0.1 for name, shape in layers.items()} for _ in range(2))
    torch.save({768: pair, "layer_structure": [1, 1], "activation_func": "linear", "name": "seeded"}, path)


if __name__ == "__main__":
    root, models = map(Path, sys.argv[1:])
    for name in ("Stable-diffusion", "Lora", "hypernetworks"):
        (models / name).mkdir(parents=True)
    torch.manual_seed(0)
    write_checkpoints = for_forge if (root / "modules_forge").is_dir() else for_webui
    write_lora(write_checkpoints(root, models / "Stable-diffusion"), models / "Lora/seeded.safetensors")
    write_hypernetwork(models / "hypernetworks/seeded.pt")
