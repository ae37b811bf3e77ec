"""The transformer of Stable Diffusion's UNets, cut at its attentions. Its layers have the same names in all hosts."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Part, Tensors
from . import fused
from .run import Run, twice


def _project(layer: Any, tokens: Tensor) -> Tensor:
    # SD 1.x stores these projections as 1x1 convolutions.
    return F.linear(tokens, layer.weight.flatten(1), layer.bias)


def _to_tokens(block: Any, x: Tensor) -> Tensors:
    return (_project(block.proj_in, channels_last(block.norm(channels_first(x))).flatten(1, 2)),)


def _to_image(block: Any, tokens: Tensor, x: Tensor) -> Tensors:
    return (_project(block.proj_out, tokens).reshape(x.shape) + x,)


def _before_self(block: Any, x: Tensor) -> Tensors:
    normed = block.norm1(x)
    return block.attn1.to_q(normed), block.attn1.to_k(normed), block.attn1.to_v(normed)


def _before_cross(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = block.attn1.to_out[0](attended) + x
    return x, block.attn2.to_q(block.norm2(x))


def _feed_forward(block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x = block.attn2.to_out[0](attended) + x
    return (block.ff(block.norm3(x)) + x,)


def _whole(block: Any, x: Tensor, keys: Tensor, values: Tensor) -> Tensors:
    return _in_parts(Run(), block, x, keys, values)


TO_TOKENS = Part("to_tokens", _to_tokens, ("norm", "proj_in"), fused.to_tokens)
TO_IMAGE = Part("to_image", _to_image, ("proj_out",), fused.to_image)
_QKV = ("attn1.to_q", "attn1.to_k", "attn1.to_v")
BEFORE_SELF = Part("before_self_attention", _before_self, ("norm1", *_QKV), fused.before_self, _QKV)
BEFORE_CROSS = Part(
    "before_cross_attention",
    _before_cross,
    ("attn1.to_out", "norm2", "attn2.to_q"),
    fused.before_cross,
    ("attn2.to_q",),
)
FEED_FORWARD = Part("feed_forward", _feed_forward, ("attn2.to_out", "norm3", "ff"), fused.feed_forward, ("ff",))
WHOLE = Part("whole_block", _whole, BEFORE_SELF.layers + BEFORE_CROSS.layers + FEED_FORWARD.layers)
PARTS = (TO_TOKENS, TO_IMAGE, BEFORE_SELF, BEFORE_CROSS, FEED_FORWARD, WHOLE)


def through_self_attention(run: Run, block: Any, x: Tensor) -> Tensors:
    """Return the tokens after it, and the queries for the cross-attention."""
    attended = run.attention(block, block.attn1.heads, *run.part(BEFORE_SELF, block, x))
    return run.part(BEFORE_CROSS, block, x, attended)


def from_cross_attention(run: Run, block: Any, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensors:
    return run.part(FEED_FORWARD, block, x, run.attention(block, block.attn2.heads, queries, keys, values))


def _in_parts(run: Run, block: Any, x: Tensor, keys: Tensor, values: Tensor) -> Tensors:
    x, queries = through_self_attention(run, block, x)
    if run.halves_equal:
        x, queries, run.halves_equal = twice(x), twice(queries), False
    return from_cross_attention(run, block, x, queries, keys, values)


def _block(run: Run, block: Any, x: Tensor, prompt: Tensor) -> Tensors:
    keys, values = run.from_prompt(block.attn2.to_k, prompt), run.from_prompt(block.attn2.to_v, prompt)
    if not run.halves_equal and run.prefers(WHOLE, block, x, keys, values):
        return run.part(WHOLE, block, x, keys, values)
    return _in_parts(run, block, x, keys, values)


def transformer_block(run: Run, block: Any, x: Tensor, prompt: Tensor) -> Tensor:
    return run.piece(_block, block, x, prompt)[0]


def _joined(run: Run, block: Any, image: Tensor, prompt: Tensor) -> Tensors:
    (tokens,) = run.part(TO_TOKENS, block, image)
    for inner in block.transformer_blocks:
        (tokens,) = _block(run, inner, tokens, prompt)
    return run.part(TO_IMAGE, block, tokens, image)


def transformer(
    run: Run, block: Any, x: Tensor, prompt: Tensor, call: Callable[[int, Any, Tensor], Tensor], patched: bool = False
) -> Tensor:
    """Run a transformer. `call(index, inner block, tokens)` calls a block as the host does, so it can be patched."""
    if not patched and run.can_join(block):
        return channels_first(run.piece(_joined, block, channels_last(x), prompt)[0])
    image = channels_last(x).contiguous()
    (tokens,) = run.piece_of(TO_TOKENS, block, run.distinct(image))
    for index, inner in enumerate(block.transformer_blocks):
        tokens = call(index, inner, tokens)
    return channels_first(run.piece_of(TO_IMAGE, block, tokens, image)[0])
