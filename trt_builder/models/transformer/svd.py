"""Stable Video Diffusion. Its transformers over space are Stable Diffusion's, and each block over time is one part."""

from typing import Any

from torch import Tensor

from ...core.tree_spec import length, tensor
from ..family import Block
from ..parts import Run, Tensors
from ..unet import spatial_transformer
from ..unet.ldm_unet import is_plain_transformer_block
from .blockwise import WHOLE, BlockwiseFamily


def _over_space(run: Run, block: Any, x: Tensor, context: Tensor, **options: Any) -> Tensors:
    return (spatial_transformer.transformer_block(run, block, x, context),)


def _example(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "latent": tensor("batch", config["in_channels"], "height", "width"),
        "context": tensor("batch", "tokens", config["context_dim"]),
        "y": tensor("batch", config["adm_in_channels"]),
        "num_video_frames": length("frames"),
    }


FAMILY = BlockwiseFamily(
    name="svd",
    label="SVD",
    network="comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel",
    suits=lambda config: bool(config.get("use_temporal_attention")),
    blocks={"BasicTransformerBlock": Block(_over_space, is_plain_transformer_block), "VideoResBlock": WHOLE},
    parts=spatial_transformer.PARTS,
    example=_example,
    usual_tokens=1,
    frames_in_batch="num_video_frames",
    idle_options=("block", "block_index"),
)
