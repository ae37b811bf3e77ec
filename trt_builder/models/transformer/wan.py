"""Wan 2.1 and 2.2, from text and from an image."""

from typing import Any

import torch
from torch import Tensor

from ...core.tree_spec import tensor
from ..family import Block
from ..parts import Part, Run, Tensors
from .blockwise import BlockwiseFamily
from .modulated import require, rotate


def _by_frame(x: Tensor, values: Tensor) -> tuple[Tensor, Tensors]:
    """The tokens, and the modulations fit to multiply them. Those have an axis of frames if each has a timestep."""
    x = x.unflatten(1, (values.shape[1], -1)) if values.ndim == 3 else x
    return x, values.unsqueeze(-2).split(x.shape[-1], -1)


def _before_self(block: Any, x: Tensor, values: Tensor, rotations: Tensor) -> Tensors:
    attention, (x, (shift, scale, *_)) = block.self_attn, _by_frame(x, values)
    x = (block.norm1(x) * (1 + scale) + shift).flatten(1, -2)
    q, k = attention.norm_q(attention.q(x)), attention.norm_k(attention.k(x))
    return rotate(q, rotations), rotate(k, rotations), attention.v(x)


def _before_cross(block: Any, x: Tensor, attended: Tensor, values: Tensor) -> Tensors:
    added, (_, _, gate, *_) = _by_frame(block.self_attn.o(attended), values)
    x = x + (gate * added).flatten(1, -2)
    return x, block.cross_attn.norm_q(block.cross_attn.q(block.norm3(x)))


def _feed_forward(block: Any, x: Tensor, attended: Tensor, values: Tensor) -> Tensors:
    x, (*_, shift, scale, gate) = _by_frame(x + block.cross_attn.o(attended), values)
    first, activation, last = block.ffn
    return ((x + gate * last(activation(first(block.norm2(x) * (1 + scale) + shift)))).flatten(1, -2),)


_PROJECTIONS = tuple(f"self_attn.{name}" for name in ("q", "k", "v", "norm_q", "norm_k"))
BEFORE_SELF = Part("before_self_attention", _before_self, _PROJECTIONS, batched=2, dtypes=(None, None, "float32"))
BEFORE_CROSS = Part(
    "before_cross_attention", _before_cross, ("self_attn.o", "norm3", "cross_attn.q", "cross_attn.norm_q")
)
FEED_FORWARD = Part("feed_forward", _feed_forward, ("cross_attn.o", "ffn"))


def _block(
    run: Run, block: Any, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor, context_img_len: Any = 257, **named: Any
) -> Tensors:
    require(e.ndim == 4 and x.shape[1] % e.shape[1] == 0 and len(freqs) == 1, "their frames differ in size")
    values, heads, cross = (block.modulation.to(x.dtype) + e).flatten(2).squeeze(1), block.num_heads, block.cross_attn
    attended = run.attention(block, heads, *run.part(BEFORE_SELF, block, x, values, freqs[0].flatten(1)))
    x, q = run.part(BEFORE_CROSS, block, x, attended, values)
    sees_an_image = hasattr(cross, "k_img")
    text = context[:, context_img_len:] if sees_an_image else context
    attended = run.attention(block, heads, q, cross.norm_k(cross.k(text)), cross.v(text))
    if sees_an_image:
        image = context[:, :context_img_len]
        k, v = cross.norm_k_img(cross.k_img(image)), cross.v_img(image)
        attended = torch.add(attended, run.attention(block, heads, q, k, v, low_precision_attention=False))
    return run.part(FEED_FORWARD, block, x, attended, values)


def _example(config: dict[str, Any]) -> dict[str, Any]:
    latent = tensor("batch", config["in_dim"], "frames", "height", "width")
    return {"latent": latent, "context": tensor("batch", "tokens", config.get("text_dim", 4096))}


FAMILY = BlockwiseFamily(
    name="wan",
    label="Wan",
    network="comfy.ldm.wan.model.WanModel",
    blocks={"WanAttentionBlock": Block(_block)},
    parts=(BEFORE_SELF, BEFORE_CROSS, FEED_FORWARD),
    heads=lambda block: block.num_heads,
    example=_example,
    shaping=("timestep", "time_dim_concat", "reference_latent", "context_latents"),
    scale=lambda config: (16 if config.get("out_dim") == 48 else 8, 4),
    usual_tokens=512,
)
