"""diffusers' `UNet2DConditionModel`."""

from typing import Any

from torch import Tensor, nn

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Part, Tensors
from ..layers import own_forward, stand_in
from . import convolutional, fused, spatial_transformer
from .family import Block, UNetFamily
from .run import Run


def _residual_part(block: Any, x: Tensor, time: Tensor) -> Tensors:
    return (
        channels_last(
            own_forward(stand_in(block, time_emb_proj=nn.Identity(), skip_time_act=True), channels_first(x), time)
        ),
    )


def _fused_residual(kit: Any, block: Any, x: Tensor, time: Tensor) -> Tensors:
    fused.require(block.output_scale_factor == 1)
    return fused.residual(kit, (block.norm1, block.conv1, block.norm2, block.conv2, block.conv_shortcut), x, time)


def _upsample_part(block: Any, x: Tensor, like: Tensor) -> Tensors:
    return (channels_last(own_forward(block, channels_first(x), like.shape[:2])),)


RESIDUAL = Part("residual", _residual_part, ("norm1", "conv1", "norm2", "conv2", "conv_shortcut"), _fused_residual)
UPSAMPLE = Part("upsample", _upsample_part, ("conv",), fused.upsample, batched=1)


def _residual_piece(run: Run, block: Any, x: Tensor, temb: Tensor) -> Tensors:
    return convolutional.residual(run, RESIDUAL, block, block.time_emb_proj, x, temb)


def _residual(run: Run, block: Any, input_tensor: Tensor, temb: Tensor) -> Tensor:
    return channels_first(run.piece(_residual_piece, block, channels_last(input_tensor), temb)[0])


def _upsample(run: Run, block: Any, hidden_states: Tensor, output_size: Any = None) -> Tensor:
    return convolutional.upsample(run, UPSAMPLE, block, hidden_states, output_size)


def _transformer(
    run: Run, block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, return_dict: bool = True, **rest: Any
) -> Any:
    if return_dict or _any_given(rest) or not isinstance(encoder_hidden_states, Tensor):
        return own_forward(block, hidden_states, encoder_hidden_states, return_dict=return_dict, **rest)

    def call(index: int, inner: Any, tokens: Tensor) -> Tensor:
        return inner(tokens, encoder_hidden_states=encoder_hidden_states)

    return (spatial_transformer.transformer(run, block, hidden_states, encoder_hidden_states, call),)


def _transformer_block(
    run: Run, block: Any, hidden_states: Tensor, *, encoder_hidden_states: Tensor, **rest: Any
) -> Tensor:
    if _any_given(rest) or not isinstance(encoder_hidden_states, Tensor):
        return own_forward(block, hidden_states, encoder_hidden_states=encoder_hidden_states, **rest)
    return spatial_transformer.transformer_block(run, block, hidden_states, encoder_hidden_states)


def _any_given(arguments: dict[str, Any]) -> bool:
    return any(value is not None and not (isinstance(value, dict) and not value) for value in arguments.values())


def _is_plain_residual(block: Any) -> bool:
    unusual = block.up or block.down or block.skip_time_act or block.time_emb_proj is None
    return isinstance(block.nonlinearity, nn.SiLU) and not unusual


def _is_plain_transformer_block(block: Any) -> bool:
    unusual = block.only_cross_attention or block.pos_embed is not None or hasattr(block, "fuser")
    return block.norm_type == "layer_norm" and block.attn2 is not None and not unusual


DIFFUSERS_UNET = UNetFamily(
    name="diffusers-unet",
    blocks={
        "ResnetBlock2D": Block(_residual, _is_plain_residual, lambda block: block.time_emb_proj),
        "Transformer2DModel": Block(_transformer, lambda block: block.is_input_continuous),
        "BasicTransformerBlock": Block(_transformer_block, _is_plain_transformer_block),
        "Downsample2D": Block(convolutional.downsample, lambda block: block.use_conv and block.norm is None),
        "Upsample2D": Block(_upsample, lambda block: block.use_conv and block.norm is None and block.name == "conv"),
        "Conv2d": Block(convolutional.first_layer, path="conv_in"),
        "GroupNorm": Block(convolutional.last_norm, path="conv_norm_out"),
    },
    parts=(
        RESIDUAL,
        UPSAMPLE,
        convolutional.DOWNSAMPLE,
        convolutional.FIRST_LAYER,
        convolutional.LAST_NORM,
        *spatial_transformer.PARTS,
    ),
    settings=(
        "heads",
        "processor",
        "residual_connection",
        "rescale_output_factor",
        "output_scale_factor",
        "time_embedding_norm",
        "use_linear_projection",
        "interpolate",
        "padding",
        "_chunk_size",
    ),
)
