"""The UNet of SD 1.x, SD 2.x, SDXL and its refiner, in the `ldm` layout that ComfyUI and Forge use."""

import functools
from typing import Any

from torch import Tensor, nn

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Part, Tensors
from ..layers import own_forward, stand_in
from . import convolutional, fused, ldm_patches, spatial_transformer
from .family import Block, UNetFamily
from .run import Run


def _residual_part(block: Any, x: Tensor, time: Tensor) -> Tensors:
    return (channels_last(own_forward(stand_in(block, emb_layers=nn.Identity()), channels_first(x), time)),)


def _fused_residual(kit: Any, block: Any, x: Tensor, time: Tensor) -> Tensors:
    first, second = block.in_layers, block.out_layers
    return fused.residual(kit, (first[0], first[2], second[0], second[3], block.skip_connection), x, time)


def _upsample_part(block: Any, x: Tensor, like: Tensor) -> Tensors:
    return (channels_last(own_forward(block, channels_first(x), output_shape=(0, 0, *like.shape[:2]))),)


RESIDUAL = Part("residual", _residual_part, ("in_layers", "out_layers", "skip_connection"), _fused_residual)
UPSAMPLE = Part("upsample", _upsample_part, ("conv",), fused.upsample, batched=1)
LAST = Part("last_layers", convolutional.whole, ("0", "2"), fused.last_layers)


def time_layer(block: Any) -> nn.Module:
    return block.emb_layers[1]


def _residual_piece(run: Run, block: Any, x: Tensor, emb: Tensor) -> Tensors:
    return convolutional.residual(run, RESIDUAL, block, time_layer(block), x, emb)


def _residual(run: Run, block: Any, x: Tensor, emb: Tensor, *options: Any) -> Tensor:
    """Run a residual block. Only Forge passes its options to these blocks."""
    if not all(ldm_patches.are_known(run, each) for each in options):
        return own_forward(block, x, emb, *options)
    return channels_first(run.piece(_residual_piece, block, channels_last(x), emb)[0])


def _upsample(run: Run, block: Any, x: Tensor, output_shape: Any = None) -> Tensor:
    return convolutional.upsample(run, UPSAMPLE, block, x, output_shape and output_shape[2:])


def _transformer(run: Run, block: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    options, count = {} if transformer_options is None else transformer_options, len(block.transformer_blocks)
    if not isinstance(context, Tensor) or not ldm_patches.are_known(run, options):
        return own_forward(block, x, context, options)

    def call(index: int, inner: Any, tokens: Tensor) -> Tensor:
        options["block_index"] = index
        return inner(tokens, context=context, transformer_options=options)

    options.update(activations_shape=list(x.shape), block_index=count - 1)
    patched = any(ldm_patches.touch(run, options, index) for index in range(count))
    return spatial_transformer.transformer(run, block, x, context, call, patched)


def _transformer_block(run: Run, block: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    options = {} if transformer_options is None else transformer_options
    if not isinstance(context, Tensor) or not ldm_patches.are_known(run, options):
        return own_forward(block, x, context, options)
    if ldm_patches.touch(run, options, options.get("block_index", 0)):
        return ldm_patches.patched_block(run, block, x, context, options)
    return spatial_transformer.transformer_block(run, block, x, context)


def is_plain_transformer_block(block: Any) -> bool:
    unusual = block.ff_in or block.disable_self_attn or getattr(block, "switch_temporal_ca_to_sa", False)
    return block.is_res and block.attn2 is not None and not unusual


# The classes of ComfyUI's layers with a quantised file, and of the build process's.
_WHEN_QUANTISED = {name: [f"manual_cast.{name}"] for name in ("Conv2d", "GroupNorm", "LayerNorm")}
_WHEN_QUANTISED["Linear"] = ["mixed_precision_ops.<locals>.MixedPrecisionOps.Linear", "StoredLinear"]

LDM_UNET = UNetFamily(
    name="ldm-unet",
    blocks={
        "ResBlock": Block(_residual, lambda block: not (block.updown or block.skip_t_emb), time_layer),
        "SpatialTransformer": Block(_transformer),
        "BasicTransformerBlock": Block(_transformer_block, is_plain_transformer_block),
        "Downsample": Block(convolutional.downsample, lambda block: block.use_conv),
        "Upsample": Block(_upsample, lambda block: block.use_conv),
        "Conv2d": Block(convolutional.first_layer, path="input_blocks.0.0"),
        "Sequential": Block(functools.partial(convolutional.in_one_part, LAST), path="out"),
    },
    parts=(RESIDUAL, UPSAMPLE, LAST, convolutional.DOWNSAMPLE, convolutional.FIRST_LAYER, *spatial_transformer.PARTS),
    settings=("heads", "use_scale_shift_norm", "exchange_temb_dims", "use_linear", "dims"),
    alike={theirs: f"disable_weight_init.{name}" for name, classes in _WHEN_QUANTISED.items() for theirs in classes},
)
