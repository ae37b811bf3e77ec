"""diffusers' pipelines, small and with seeded weights."""

import diffusers
import numpy
import torch
from machine import DEVICE, DTYPE, LATENT_TOLERANCE, assert_ran_on_plans, finish_builds
from PIL import Image
from unets import RANGED, unet

import trt_builder
from trt_builder.bench.fixtures import diffusers_pipelines as seeded
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seed_weights, seeded_tensor

SIDE = 128
XL = {"use_linear_projection": True, "transformer_layers_per_block": 2, "addition_embed_type": "text_time"}
XL |= {"addition_time_embed_dim": 8, "sample_size": SIDE // 8}


def vae(**changes):
    config = {"block_out_channels": (32,) * 4, "norm_num_groups": 8, "scaling_factor": 1.0, "sample_size": 64}
    return seeded.vae(config | changes, DEVICE, DTYPE)


def encoder(width, projects=False):
    return seeded.text_encoder((width, 2, 2), projects, DEVICE, DTYPE)


def sd(**changes):
    return seeded.pipeline(unet(sample_size=SIDE // 8, **changes), vae(), encoder(64))


def sdxl():
    return seeded.pipeline(unet(**XL, projection_class_embeddings_input_dim=80), vae(), encoder(32), encoder(32, True))


def refiner():
    return seeded.pipeline(unet(5, **XL, projection_class_embeddings_input_dim=104), vae(), None, encoder(64, True))


def controlnet(pipeline, seed):
    made = diffusers.ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=(4, 4, 8, 8))
    return seed_weights(torch.nn.Module.to(made, DTYPE), DEVICE, seed).eval()


def fast(pipeline, **options):
    return trt_builder.accelerate(pipeline, profile=RANGED, **options)


def picture(seed=0, mode="RGB"):
    levels = numpy.random.default_rng(seed).integers(0, 256, (8, 8, 3), numpy.uint8)
    return Image.fromarray(levels).resize((SIDE, SIDE)).convert(mode)


def render(pipeline, seed=1, **changes):
    pipeline.set_progress_bar_config(disable=True)
    arguments = {"prompt": "a cat", "num_inference_steps": 3, "guidance_scale": 3.0, "output_type": "pt"}
    return pipeline(**arguments | {"generator": torch.Generator().manual_seed(seed)} | changes).images.cpu()


def assert_same(ours, plain, **changes):
    """Everything ran on engines, once those that the first try ordered are there. Returns the image."""
    expected = render(plain, **changes)
    for _ in range(2):
        actual, report = render(ours, **changes), trt_builder.report(ours)
        assert relative_error(actual, expected) < LATENT_TOLERANCE
        if not any(Code.BEING_BUILT in each.codes for each in (report, *report.controlnets, *report.vae)):
            break
        finish_builds()
    for each in (report, *report.controlnets, *report.vae):
        assert_ran_on_plans(each)
    return actual


def assert_differs(image, other):
    assert relative_error(image, other) > 0.002


def lora(pipeline, seed):
    tensors, cpu = {}, torch.device("cpu")
    for name, weight in pipeline.unet.named_parameters():
        if "_block" in name and weight.ndim > 1 and ("attentions" in name or "resnets" in name):
            key = f"unet.{name.removesuffix('.weight')}"
            down = seeded_tensor((4, *weight.shape[1:]), torch.float32, cpu, seed) * weight[0].numel() ** -0.5
            up = seeded_tensor((len(weight), 4, *[1] * (weight.ndim - 2)), torch.float32, cpu, seed + 1) * 0.2
            tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    return tensors


def ip_adapter(pipeline):
    def weight(*shape):
        return seeded_tensor(shape, torch.float32, torch.device("cpu"), len(shape)) * shape[-1] ** -0.5

    projection = {"proj.weight": weight(256, 16), "proj.bias": weight(256)}
    projection |= {"norm.weight": 1 + weight(64), "norm.bias": weight(64)}
    numbers = range(1, len(pipeline.unet.attn_processors), 2)
    layers = {f"{number}.to_{name}_ip.weight": weight(64, 64) for number in numbers for name in "kv"}
    return {"image_proj": projection, "ip_adapter": layers}
