"""The same UNets as Stability AI's own `ldm` and `sgm` packages have them. WebUI runs these."""

import functools
from typing import Any

from torch import Tensor, nn

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Part, Tensors
from ..layers import own_forward, stand_in
from . import convolutional, fused, ldm_unet, spatial_transformer
from .family import Block, UNetFamily
from .run import Run


def _with_plain_norm(layers: Any) -> Any:
    """Return layers with a plain first norm. WebUI's widens its input and not its weights, which needs autocast."""
    norm = stand_in(layers[0])
    norm.__class__ = nn.GroupNorm
    return nn.Sequential(norm, *list(layers)[1:])


def _residual_part(block: Any, x: Tensor, time: Tensor) -> Tensors:
    plain = {name: _with_plain_norm(getattr(block, name)) for name in ("in_layers", "out_layers")}
    duplicate = stand_in(block, emb_layers=nn.Identity(), use_checkpoint=False, **plain)
    vars(duplicate).pop("_forward", None)  # ControlNet's extension leaves one behind that is bound to the block.
    return (channels_last(own_forward(duplicate, channels_first(x), time)),)


def _last_part(block: Any, x: Tensor) -> Tensors:
    return convolutional.whole(_with_plain_norm(block), x)


RESIDUAL = Part("residual", _residual_part, ldm_unet.RESIDUAL.layers, ldm_unet.RESIDUAL.fused)
UPSAMPLE = Part("upsample", convolutional.whole, ("conv",), fused.upsample)
LAST = Part("last_layers", _last_part, ldm_unet.LAST.layers, fused.last_layers)


def _residual_piece(run: Run, block: Any, x: Tensor, emb: Tensor) -> Tensors:
    return convolutional.residual(run, RESIDUAL, block, ldm_unet.time_layer(block), x, emb)


def _residual(run: Run, block: Any, x: Tensor, emb: Tensor) -> Tensor:
    return channels_first(run.piece(_residual_piece, block, channels_last(x), emb)[0])


def _transformer(run: Run, block: Any, x: Tensor, context: Any = None) -> Tensor:
    if not isinstance(context, Tensor):
        return own_forward(block, x, context)
    return spatial_transformer.transformer(run, block, x, context, lambda _, inner, x: inner(x, context=context))


def _transformer_block(run: Run, block: Any, x: Tensor, context: Any = None, *rest: Any, **named: Any) -> Tensor:
    if rest or named or not isinstance(context, Tensor):
        return own_forward(block, x, context, *rest, **named)
    return spatial_transformer.transformer_block(run, block, x, context)


def _is_plain_residual(block: Any) -> bool:
    return not (block.updown or getattr(block, "skip_t_emb", False))


STABILITY_UNET = UNetFamily(
    name="stability-unet",
    blocks={
        "ResBlock": Block(_residual, _is_plain_residual, ldm_unet.time_layer),
        "SpatialTransformer": Block(_transformer),
        "BasicTransformerBlock": Block(_transformer_block, lambda block: not block.disable_self_attn),
        "Downsample": Block(convolutional.downsample, lambda block: block.use_conv),
        "Upsample": Block(functools.partial(convolutional.in_one_part, UPSAMPLE), lambda block: block.use_conv),
        "Conv2d": Block(convolutional.first_layer, path="input_blocks.0.0"),
        "Sequential": Block(functools.partial(convolutional.in_one_part, LAST), path="out"),
    },
    parts=(RESIDUAL, UPSAMPLE, LAST, convolutional.DOWNSAMPLE, convolutional.FIRST_LAYER, *spatial_transformer.PARTS),
    settings=ldm_unet.LDM_UNET.settings,
    # WebUI's flags choose between these.
    alike={"GroupNorm32": "GroupNorm", "MemoryEfficientCrossAttention": "CrossAttention"},
)
