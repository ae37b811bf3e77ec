"""Flux.1: dev, schnell, Kontext and the others of their layout."""

from typing import Any

import torch
from torch import Tensor

from ...core.tree_spec import tensor
from ..family import Block
from ..parts import Part, Run, Tensors
from .blockwise import BlockwiseFamily
from .modulated import by_head, joined, modulate, modulation, require, rotate, spread


def _normed(norm: Any, projected: Tensor, heads: int) -> Tensors:
    q, k, v = projected.chunk(3, -1)
    return by_head(norm.query_norm, q, heads), by_head(norm.key_norm, k, heads), v


def _bounded(x: Tensor) -> Tensor:
    """Flux overflows in float16, and its blocks put up with that."""
    return torch.nan_to_num(x, 0.0, 65504, -65504) if x.dtype == torch.float16 else x


def _before_double(block: Any, image: Tensor, text: Tensor, vector: Tensor, rotations: Tensor) -> Tensors:
    def stream(name: str, x: Tensor) -> tuple[Tensor, Tensors]:
        values, attention = modulation(getattr(block, f"{name}_mod").lin, vector), getattr(block, f"{name}_attn")
        projected = attention.qkv(modulate(getattr(block, f"{name}_norm1"), x, *spread(values, x)[:2]))
        return values, _normed(attention.norm, projected, block.num_heads)

    (image_values, of_image), (text_values, of_text) = stream("img", image), stream("txt", text)
    q, k, v = joined(of_text, of_image)
    return rotate(q, rotations), rotate(k, rotations), v, image_values, text_values


def _after_double(block: Any, image: Tensor, text: Tensor, attended: Tensor, *values: Tensor) -> Tensors:
    def stream(name: str, x: Tensor, attended: Tensor, values: Tensor) -> Tensor:
        gate, shift, scale, last_gate = spread(values, x)[2:]
        x = x + gate * getattr(block, f"{name}_attn").proj(attended)
        return x + last_gate * getattr(block, f"{name}_mlp")(modulate(getattr(block, f"{name}_norm2"), x, shift, scale))

    of_text, of_image = attended.split([text.shape[1], image.shape[1]], 1)
    return stream("img", image, of_image, values[0]), _bounded(stream("txt", text, of_text, values[1]))


def _before_single(block: Any, x: Tensor, vector: Tensor, rotations: Tensor) -> Tensors:
    values = modulation(block.modulation.lin, vector)
    projected = block.linear1(modulate(block.pre_norm, x, *spread(values, x)[:2]))
    q, k, v = _normed(block.norm, projected[..., : 3 * block.hidden_size], block.num_heads)
    # The feed-forward's share stays where it is: the next part copies it in any case.
    return rotate(q, rotations), rotate(k, rotations), v, projected, values


def _after_single(block: Any, x: Tensor, attended: Tensor, projected: Tensor, values: Tensor) -> Tensors:
    hidden = block.mlp_act(projected[..., 3 * block.hidden_size :])
    return (_bounded(x + spread(values, x)[2] * block.linear2(torch.cat([attended, hidden], 2))),)


def _of_both(*layers: str) -> tuple[str, ...]:
    return tuple(f"{stream}_{layer}" for stream in ("img", "txt") for layer in layers)


BEFORE_DOUBLE = Part(
    "before_attention", _before_double, _of_both("mod", "attn.qkv", "attn.norm"), dtypes=(None, None, None, "float32")
)
AFTER_DOUBLE = Part("after_attention", _after_double, _of_both("attn.proj", "mlp"))
BEFORE_SINGLE = Part("before_single", _before_single, ("modulation", "linear1", "norm"), dtypes=(None, None, "float32"))
AFTER_SINGLE = Part("after_single", _after_single, ("linear2",))


def _rotations(pe: Any, vec: Any, others: tuple[Any, ...]) -> Tensor:
    """`others` are a mask, and tokens with a timestep of their own."""
    plain = pe is not None and vec.ndim == 2 and all(each is None or isinstance(each, dict) for each in others)
    require(plain, "the call has an attention mask, or a timestep for some tokens alone")
    return pe[:, 0].flatten(2)


def _double(run: Run, block: Any, img: Tensor, txt: Tensor, vec: Tensor, pe: Any, *more: Any, **named: Any) -> Tensors:
    rotations = _rotations(pe, vec, (*more, *named.values()))
    q, k, v, *values = run.part(BEFORE_DOUBLE, block, img, txt, vec, rotations)
    return run.part(AFTER_DOUBLE, block, img, txt, run.attention(block, block.num_heads, q, k, v), *values)


def _single(run: Run, block: Any, x: Tensor, vec: Tensor, pe: Any, *more: Any, **named: Any) -> Tensors:
    q, k, v, *rest = run.part(BEFORE_SINGLE, block, x, vec, _rotations(pe, vec, (*more, *named.values())))
    return run.part(AFTER_SINGLE, block, x, run.attention(block, block.num_heads, q, k, v), *rest)


def _example(config: dict[str, Any]) -> dict[str, Any]:
    latent = tensor("batch", config["in_channels"], "height", "width")
    return {"latent": latent, "context": tensor("batch", "tokens", config["context_in_dim"])}


def _references(config: dict[str, Any], count: int) -> dict[str, Any]:
    return {"ref_latents": [tensor("batch", config["in_channels"], "height", "width")] * count}


FAMILY = BlockwiseFamily(
    name="flux",
    label="Flux",
    network="comfy.ldm.flux.model.Flux",
    suits=lambda config: not (config.get("global_modulation") or config.get("yak_mlp")),
    blocks={"DoubleStreamBlock": Block(_double), "SingleStreamBlock": Block(_single)},
    parts=(BEFORE_DOUBLE, AFTER_DOUBLE, BEFORE_SINGLE, AFTER_SINGLE),
    heads=lambda block: block.num_heads,
    example=_example,
    shaping=("ref_latents",),
    references=_references,
    usual_tokens=256,
    guided=False,
)
