"""The steps of a workflow, as functions over the real ComfyUI."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans

from trt_builder.bench.fixtures import comfyui_sampling, comfyui_unets
from trt_builder.hosts.comfyui.headless import find_comfyui, load_checkpoint
from trt_builder.models.accuracy import relative_error

__all__ = ["load_checkpoint"]

CPU = torch.device("cpu")
IS_TODAYS = bool((_root := find_comfyui()) and (_root / "comfy" / "ldm" / "qwen_image21").is_dir())
RANGES = {"min_width": 48, "max_width": 128, "min_height": 48, "max_height": 128, "max_batch_size": 2}


def write_small(path, seed=0, **changes):
    comfyui_unets.write_checkpoint(path, comfyui_unets.CONFIGS["small"] | changes, CPU, seed)
    return path


def node(name):
    return sys.modules["pack"].NODE_CLASS_MAPPINGS[name]()


def build(model, **inputs):
    return node("BuildTRTEngine").build(model, **{"width": 64, "height": 64, "wait": True} | RANGES | inputs)[1]


def loader(model, when_no_engine_fits="stop with an error", **inputs):
    return node("TensorRTUNetLoader").load(model, when_no_engine_fits=when_no_engine_fits, node_id="7", **inputs)[0]


def vae_loader(vae, **inputs):
    return node("TensorRTVAELoader").load(vae, node_id="9", **inputs)[0]


def report(model):
    return model.get_attachment("trt_builder").report


def prompt(seed, tokens=77, width=768, **extras):
    ((embedding, options),) = comfyui_unets.seeded_conditioning(width, seed, tokens)
    return [[embedding, options | extras]]


def as_callback(on_step):
    return on_step and (lambda step, *rest: on_step(step))


def sample(model, positive=None, negative=None, width=64, height=64, images=1, cfg=4.0, steps=3, on_step=None):
    latent = torch.zeros(images, 4, height // 8, width // 8)
    return comfyui_sampling.sample(
        model, positive or prompt(1), negative or prompt(2), latent, steps, cfg, as_callback(on_step)
    )


def settled(model):
    """ComfyUI computes the schedule wherever the model lies, so the image that loads it differs in the last bits."""
    sample(model)
    return sample(model)


def assert_honoured(fast, actual, expected, without):
    """A feature gave what it gives without the pack, that is far from the result without it, and engines ran."""
    assert_ran_on_plans(report(fast))
    error = relative_error(actual, expected)
    assert error < LATENT_TOLERANCE
    assert relative_error(actual, without) > max(5 * error, 0.002)


def lora_file(model, seed=5):
    return comfyui_unets.lora_weights(model.model.diffusion_model, seed)


def with_lora(model, strength=1.0, tensors=None):
    import comfy.sd

    return comfy.sd.load_lora_for_models(model, None, tensors or lora_file(model), strength, 0)[0]


def saved_by(name, thing):
    """The file that one of ComfyUI's saving nodes writes, without its metadata, whose order is random."""
    from comfy_extras import nodes_model_merging

    with TemporaryDirectory() as folder:
        saver = getattr(nodes_model_merging, name)()
        saver.output_dir = folder
        saver.save(thing, "saved")
        return safetensors.torch.save(safetensors.torch.load(next(Path(folder).iterdir()).read_bytes()))
