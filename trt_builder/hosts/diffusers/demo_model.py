"""The demo's small UNet, and a sampler for it."""

from typing import Any

import torch
from torch import Tensor

from ...core.errors import TRTBuilderError
from ...core.packages import install_command
from ...weights.seeded import seed_weights, seeded_tensor

SIDE, STEPS, GUIDANCE, PROMPT_WIDTH = 256, 20, 7.0, 64


def small_unet(device: torch.device, dtype: torch.dtype, seed: int = 0, **changes: Any) -> Any:
    """Stable Diffusion's UNet at two narrow levels, with seeded weights."""
    try:
        from diffusers import UNet2DConditionModel
    except ImportError as error:
        command = install_command("diffusers")
        raise TRTBuilderError(f"The demo needs diffusers. Run: {command}") from error
    config = {
        "sample_size": SIDE // 8,
        "block_out_channels": (64, 64),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": PROMPT_WIDTH,
        "attention_head_dim": 2,
    }
    return seed_weights(torch.nn.Module.to(UNet2DConditionModel(**config | changes), dtype), device, seed).eval()


@torch.no_grad()
def denoise(unet: Any) -> Tensor:
    from diffusers import EulerDiscreteScheduler

    scheduler = EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    scheduler.set_timesteps(STEPS, unet.device)
    prompts = seeded_tensor((2, 77, PROMPT_WIDTH), unet.dtype, unet.device, 1)
    latent = seeded_tensor((1, 4, SIDE // 8, SIDE // 8), torch.float32, unet.device, 2) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        both = scheduler.scale_model_input(torch.cat([latent] * 2), timestep).to(unet.dtype)
        negative, positive = unet(both, timestep, prompts).sample.float().chunk(2)
        latent = scheduler.step(negative + GUIDANCE * (positive - negative), timestep, latent).prev_sample
    return latent.cpu()
