"""The encoder and the decoder of Stable Diffusion's VAE. The one attention of each stays the host's."""

import functools
from typing import Any

from torch import Tensor

from ..family import Block, Family
from ..parts import Part, Run, Tensors, own_forward
from ..unet import convolutional, fused


def _fused_residual(kit: Any, block: Any, x: Tensor) -> Tensors:
    layers = block.norm1, block.conv1, block.norm2, block.conv2, getattr(block, "nin_shortcut", None)
    return fused.residual(kit, layers, x, None)


RESIDUAL = Part("residual", convolutional.whole, ("norm1", "conv1", "norm2", "conv2", "nin_shortcut"), _fused_residual)
UPSAMPLE = Part("upsample", convolutional.whole, ("conv",), fused.upsample)


def _block(part: Part, run: Run, block: Any, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    """The other arguments are for video, or a time embedding."""
    if named or any(rest):
        return own_forward(block, x, *rest, **named)
    return convolutional.in_one_part(part, run, block, x)


LDM_VAE = Family(
    name="ldm-vae",
    blocks={
        "ResnetBlock": Block(functools.partial(_block, RESIDUAL), lambda block: not block.use_conv_shortcut),
        "Upsample": Block(functools.partial(_block, UPSAMPLE), lambda block: block.with_conv),
        "Downsample": Block(functools.partial(_block, convolutional.DOWNSAMPLE), lambda block: block.with_conv),
        "Conv2d": Block(convolutional.first_layer, path="conv_in"),
        "GroupNorm": Block(convolutional.last_norm, path="norm_out"),
    },
    parts=(RESIDUAL, UPSAMPLE, convolutional.DOWNSAMPLE, convolutional.FIRST_LAYER, convolutional.LAST_NORM),
    settings=("scale_factor",),
    one_image_at_a_time=True,
    fused_paths=("fused_norm",),
)
