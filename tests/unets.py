"""diffusers' small UNet, and calls of it."""

import torch
from machine import DEVICE, DTYPE

import trt_builder
from trt_builder import Profile
from trt_builder.bench.fixtures.demo_unet import PROMPT_WIDTH, small_unet
from trt_builder.weights.seeded import seeded_tensor

RANGED = Profile.of((64, 128, 192), (64, 128, 192), (1, 1, 2))


def unet(seed=0, **changes):
    return small_unet(DEVICE, DTYPE, seed, **changes)


def accelerated(seed=0, **changes):
    return trt_builder.accelerate(unet(seed, **changes), profile=RANGED)


def noise(*shape, seed=0):
    return seeded_tensor(shape, DTYPE, DEVICE, seed)


@torch.no_grad()
def call(network, batch=2, width=128, height=128, tokens=77, timestep=999, seed=1, **extra):
    latent = noise(batch, network.config.in_channels, height // 8, width // 8, seed=seed)
    return network(latent, timestep, noise(batch, tokens, PROMPT_WIDTH, seed=seed + 1), **extra).sample
