"""SD 3 and SD 3.5, medium and large. Their blocks are already cut at the attention, so the parts are the host's."""

from typing import Any

from torch import Tensor

from ...core.tree_spec import tensor
from ..family import Block
from ..parts import Part, Run, Tensors
from .blockwise import BlockwiseFamily
from .modulated import joined


def _flat(projections: Tensors) -> Tensors:
    return tuple(each.flatten(2) for each in projections)


def _before(block: Any, text: Tensor, image: Tensor, vector: Tensor) -> Tensors:
    """What is attended to together, then by the image alone, and the modulations of the image and of the text."""
    of_text, text_rest = block.context_block.pre_attention(text, vector)
    if block.x_block.x_block_self_attn:
        of_image, alone, image_rest = block.x_block.pre_attention_x(image, vector)
    else:
        (of_image, image_rest), alone = block.x_block.pre_attention(image, vector), ()
    return *joined(_flat(of_text), _flat(of_image)), *_flat(alone), *image_rest[1:], *(text_rest or ())[1:]


def _after(block: Any, text: Tensor, image: Tensor, attended: Tensor, *rest: Tensor) -> Tensors:
    of_text, of_image = attended.split([text.shape[1], image.shape[1]], 1)
    if block.x_block.x_block_self_attn:
        image, rest = block.x_block.post_attention_x(of_image, rest[0], image, *rest[1:6]), rest[6:]
    else:
        image, rest = block.x_block.post_attention(of_image, image, *rest[:4]), rest[4:]
    return (block.context_block.post_attention(of_text, text, *rest), image) if rest else (image,)


def _of_both(*layers: str) -> tuple[str, ...]:
    return tuple(f"{stream}.{layer}" for stream in ("context_block", "x_block") for layer in layers)


_PROJECTIONS = [f"{attention}.{layer}" for attention in ("attn", "attn2") for layer in ("qkv", "ln_q", "ln_k")]
BEFORE = Part("before_attention", _before, _of_both("adaLN_modulation", *_PROJECTIONS))
AFTER = Part("after_attention", _after, _of_both("attn.proj", "attn2.proj", "mlp"))


def _heads(block: Any) -> int:
    return block.x_block.attn.num_heads


def _joint(run: Run, block: Any, text: Tensor, image: Tensor, c: Tensor, **options: Any) -> Tensors:
    q, k, v, *rest = run.part(BEFORE, block, text, image, c)
    if block.x_block.x_block_self_attn:
        rest[:3] = [run.attention(block, _heads(block), *rest[:3])]
    return run.part(AFTER, block, text, image, run.attention(block, _heads(block), q, k, v), *rest)


def _example(config: dict[str, Any]) -> dict[str, Any]:
    embedder = config.get("context_embedder_config", {}).get("params", {})
    latent = tensor("batch", config["in_channels"], "height", "width")
    return {"latent": latent, "context": tensor("batch", "tokens", embedder.get("in_features", 4096))}


FAMILY = BlockwiseFamily(
    name="sd3",
    label="SD 3",
    network="comfy.ldm.modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
    blocks={"JointBlock": Block(_joint, lambda block: not block.x_block.scale_mod_only)},
    parts=(BEFORE, AFTER),
    heads=_heads,
    example=_example,
    usual_tokens=154,
)
