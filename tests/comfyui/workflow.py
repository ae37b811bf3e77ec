"""The steps of a workflow, as functions over the real ComfyUI."""

import sys

import torch

from trt_builder.hosts.comfyui import checkpoints, sampling
from trt_builder.hosts.comfyui.headless import load_checkpoint
from trt_builder.seeded import seeded_tensor

__all__ = ["load_checkpoint"]

CPU = torch.device("cpu")
RANGES = {"min_width": 48, "max_width": 128, "min_height": 48, "max_height": 128, "max_batch_size": 2}


def write_small(path, seed=0, **changes):
    checkpoints.write_checkpoint(path, checkpoints.CONFIGS["small"] | changes, CPU, seed)
    return path


def node(name):
    return sys.modules["pack"].NODE_CLASS_MAPPINGS[name]()


def build(model, **inputs):
    return node("BuildTRTEngine").build(model, **{"width": 64, "height": 64, "wait": True} | RANGES | inputs)[1]


def loader(model, when_no_engine_fits="stop with an error", **inputs):
    return node("TensorRTUNetLoader").load(model, when_no_engine_fits=when_no_engine_fits, node_id="7", **inputs)[0]


def report(model):
    return model.get_attachment("trt_builder").report


def prompt(seed, tokens=77, width=768, **extras):
    ((embedding, options),) = checkpoints.seeded_conditioning(width, seed, tokens)
    return [[embedding, options | extras]]


def sample(model, positive=None, negative=None, width=64, height=64, images=1, cfg=4.0, steps=3, on_step=None):
    latent = torch.zeros(images, 4, height // 8, width // 8)
    return sampling.sample(model, positive or prompt(1), negative or prompt(2), latent, steps, cfg, on_step)


def lora_file(model, seed=5):
    """The tensors of a LoCon for every linear and convolutional layer of the blocks."""
    tensors = {}
    for name, weight in model.model.diffusion_model.named_parameters():
        if "_blocks." in name and weight.ndim > 1:
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            down = seeded_tensor((4, *weight.shape[1:]), torch.float32, CPU, seed) * weight[0].numel() ** -0.5
            up = seeded_tensor((len(weight), 4, *[1] * (weight.ndim - 2)), torch.float32, CPU, seed + 1) * 0.2
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
    return tensors


def with_lora(model, strength=1.0):
    import comfy.sd

    return comfy.sd.load_lora_for_models(model, None, lora_file(model), strength, 0)[0]
