"""Writes a small Flux with its text encoders, its VAE and a LoRA, in Forge Neo's own Python.

As an extension's script, it has Neo make a T5 of that size: its own takes 9 GB.
"""

import sys
from pathlib import Path

T5 = {"d_model": 64, "d_ff": 64, "num_heads": 2, "d_kv": 32, "num_layers": 2}


def write(root, models):
    sys.path.insert(0, str(Path(__file__).parents[3]))
    import torch
    from in_neo import FLUX, seeded
    from safetensors.torch import save_file
    from seeded_models import CLIPTextConfig, CLIPTextModel, weights

    cpu, configs = seeded.start(root), root / "backend/huggingface/black-forest-labs/FLUX.1-dev"
    from backend import loader
    from backend.nn.t5 import IntegratedT5
    from backend.nn.vae import IntegratedAutoencoderKL

    flux = seeded.seeded_file("flux", seeded.config_of("flux") | FLUX | {"context_in_dim": T5["d_model"]}, None, cpu)
    tensors, lora = {f"model.diffusion_model.{name}": each.cpu() for name, each in flux.items()}, {}
    tensors |= weights("vae.", IntegratedAutoencoderKL.from_config(str(configs / "vae")))
    clip = CLIPTextModel(CLIPTextConfig.from_pretrained(configs / "text_encoder"))
    tensors |= weights("text_encoders.clip_l.transformer.", clip)
    tensors |= weights(
        "text_encoders.t5xxl.", IntegratedT5(loader.read_arbitrary_config(configs / "text_encoder_2") | T5)
    )
    torch.manual_seed(0)
    for name, weight in ((x, y) for x, y in flux.items() if "_blocks." in x and y.ndim == 2):
        key = f"diffusion_model.{name.removesuffix('.weight')}"
        lora[f"{key}.lora_down.weight"] = torch.randn(4, weight.shape[1]) * weight.shape[1] ** -0.5
        lora[f"{key}.lora_up.weight"] = torch.randn(len(weight), 4) * 0.5
    for name, content in (("Stable-diffusion/small", tensors), ("Lora/seeded", lora)):
        (models / name).parent.mkdir(parents=True)
        save_file(content, models / f"{name}.safetensors")


if __name__ == "__main__":
    write(*map(Path, sys.argv[1:]))
else:
    from backend import loader

    read = loader.read_arbitrary_config
    loader.read_arbitrary_config = lambda folder: read(folder) | (T5 if "d_kv" in read(folder) else {})
