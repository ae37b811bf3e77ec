"""AuraFlow."""

from typing import Any

from torch import Tensor

from ...core.tree_spec import tensor
from ..family import Block
from ..parts import Part, Run, Tensors
from .blockwise import BlockwiseFamily
from .modulated import by_head, joined, modulate, spread


def _projected(attention: Any, stream: int, x: Tensor) -> Tensors:
    """The text, or the only stream, is 1, and the image 2."""
    q, k, v = (getattr(attention, f"w{stream}{name}")(x) for name in "qkv")
    q_norm, k_norm = (getattr(attention, f"{name}_norm{stream}") for name in "qk")
    return by_head(q_norm, q, attention.n_heads), by_head(k_norm, k, attention.n_heads), v


def _rest(norm: Any, mlp: Any, x: Tensor, attended: Tensor, values: Tensor) -> Tensor:
    """The attention's result reaches the output only through the feed-forward layer."""
    gate, shift, scale, last_gate = spread(values, x)[2:]
    return x + last_gate * mlp(modulate(norm, x + gate * attended, shift, scale))


def _before_double(block: Any, text: Tensor, image: Tensor, vector: Tensor) -> Tensors:
    text_values, image_values = block.modC(vector), block.modX(vector)
    of_text = _projected(block.attn, 1, modulate(block.normC1, text, *spread(text_values, text)[:2]))
    of_image = _projected(block.attn, 2, modulate(block.normX1, image, *spread(image_values, image)[:2]))
    return *joined(of_text, of_image), text_values, image_values


def _after_double(block: Any, text: Tensor, image: Tensor, attended: Tensor, *values: Tensor) -> Tensors:
    of_text, of_image = attended.split([text.shape[1], image.shape[1]], 1)
    return (
        _rest(block.normC2, block.mlpC, text, block.attn.w1o(of_text), values[0]),
        _rest(block.normX2, block.mlpX, image, block.attn.w2o(of_image), values[1]),
    )


def _before_single(block: Any, x: Tensor, vector: Tensor) -> Tensors:
    values = block.modCX(vector)
    return *_projected(block.attn, 1, modulate(block.norm1, x, *spread(values, x)[:2])), values


def _after_single(block: Any, x: Tensor, attended: Tensor, values: Tensor) -> Tensors:
    return (_rest(block.norm2, block.mlp, x, block.attn.w1o(attended), values),)


_FIRST = tuple(f"attn.{name}" for n in (1, 2) for name in (f"w{n}q", f"w{n}k", f"w{n}v", f"q_norm{n}", f"k_norm{n}"))
BEFORE_DOUBLE = Part("before_attention", _before_double, ("modC", "modX", *_FIRST))
AFTER_DOUBLE = Part("after_attention", _after_double, ("attn.w1o", "attn.w2o", "mlpC", "mlpX"))
BEFORE_SINGLE = Part("before_single", _before_single, ("modCX", *_FIRST))
AFTER_SINGLE = Part("after_single", _after_single, ("attn.w1o", "mlp"))


def _double(run: Run, block: Any, c: Tensor, x: Tensor, global_cond: Tensor, *more: Any, **named: Any) -> Tensors:
    q, k, v, *values = run.part(BEFORE_DOUBLE, block, c, x, global_cond)
    return run.part(AFTER_DOUBLE, block, c, x, run.attention(block, block.attn.n_heads, q, k, v), *values)


def _single(run: Run, block: Any, cx: Tensor, global_cond: Tensor, *more: Any, **named: Any) -> Tensors:
    q, k, v, values = run.part(BEFORE_SINGLE, block, cx, global_cond)
    return run.part(AFTER_SINGLE, block, cx, run.attention(block, block.attn.n_heads, q, k, v), values)


def _example(config: dict[str, Any]) -> dict[str, Any]:
    latent = tensor("batch", config.get("in_channels", 4), "height", "width")
    return {"latent": latent, "context": tensor("batch", "tokens", config["cond_seq_dim"])}


FAMILY = BlockwiseFamily(
    name="auraflow",
    label="AuraFlow",
    network="comfy.ldm.aura.mmdit.MMDiT",
    blocks={"MMDiTBlock": Block(_double), "DiTBlock": Block(_single)},
    parts=(BEFORE_DOUBLE, AFTER_DOUBLE, BEFORE_SINGLE, AFTER_SINGLE),
    heads=lambda block: block.attn.n_heads,
    example=_example,
    usual_tokens=256,
)
