"""The encoder and the decoder of diffusers' `AutoencoderKL`. The one attention of each stays the host's."""

import functools
from typing import Any

from torch import Tensor, nn

from ..family import Block, Family
from ..parts import Part, Run, Tensors, nchw, nhwc, own_forward
from ..unet import convolutional, fused
from ..unet.diffusers_unet import DIFFUSERS_UNET


def _residual_part(block: Any, x: Tensor) -> Tensors:
    return (nhwc(own_forward(block, nchw(x), None)),)


def _fused_residual(kit: Any, block: Any, x: Tensor) -> Tensors:
    fused.require(block.output_scale_factor == 1)
    return fused.residual(kit, (block.norm1, block.conv1, block.norm2, block.conv2, block.conv_shortcut), x, None)


RESIDUAL = Part("residual", _residual_part, ("norm1", "conv1", "norm2", "conv2", "conv_shortcut"), _fused_residual)
UPSAMPLE = Part("upsample", convolutional.whole, ("conv",), fused.upsample)


def _block(part: Part, run: Run, block: Any, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    if any(value is not None for value in (*rest, *named.values())):
        return own_forward(block, x, *rest, **named)
    return convolutional.in_one_part(part, run, block, x)


def _is_plain_residual(block: Any) -> bool:
    return isinstance(block.nonlinearity, nn.SiLU) and not (block.up or block.down) and block.time_emb_proj is None


DIFFUSERS_VAE = Family(
    name="diffusers-vae",
    blocks={
        "ResnetBlock2D": Block(functools.partial(_block, RESIDUAL), _is_plain_residual),
        "Upsample2D": Block(functools.partial(_block, UPSAMPLE), DIFFUSERS_UNET.blocks["Upsample2D"].accepts),
        **{name: DIFFUSERS_UNET.blocks[name] for name in ("Downsample2D", "Conv2d", "GroupNorm")},
    },
    parts=(RESIDUAL, UPSAMPLE, convolutional.DOWNSAMPLE, convolutional.FIRST_LAYER, convolutional.LAST_NORM),
    settings=DIFFUSERS_UNET.settings,
    one_image_at_a_time=True,
)
