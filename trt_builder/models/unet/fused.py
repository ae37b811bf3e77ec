"""Parts in terms of our own kernels. Each serves a kind of block only once it has matched the host's own part."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...cuda.channels_last import channels_first, channels_last
from ...graph.part import Tensors

if TYPE_CHECKING:
    from ...kernels.toolkit import Toolkit


def to_tokens(kit: "Toolkit", block: Any, x: Tensor) -> Tensors:
    normed = kit.group_norm(block.norm, x, silu=False).flatten(1, 2)
    return (F.linear(normed, block.proj_in.weight.flatten(1), block.proj_in.bias),)


def to_image(kit: "Toolkit", block: Any, tokens: Tensor, x: Tensor) -> Tensors:
    return (kit.add_into(F.linear(tokens, block.proj_out.weight.flatten(1)).view(x.shape), x, block.proj_out.bias),)


def before_self(kit: "Toolkit", block: Any, x: Tensor) -> Tensors:
    layers = block.attn1.to_q, block.attn1.to_k, block.attn1.to_v
    require(all(layer.bias is None for layer in layers))
    return kit.three(layers, kit.layer_norm(block.norm1, x)[1])


def before_cross(kit: "Toolkit", block: Any, x: Tensor, attended: Tensor) -> Tensors:
    x, normed = kit.layer_norm(block.norm2, x, kit.after_attention(block.attn1.to_out[0], attended))
    return x, kit.linear(block.attn2.to_q, normed)


def feed_forward(kit: "Toolkit", block: Any, x: Tensor, attended: Tensor) -> Tensors:
    gate, _, last = block.ff.net
    require(type(gate).__name__ == "GEGLU")
    x, normed = kit.layer_norm(block.norm3, x, kit.after_attention(block.attn2.to_out[0], attended), last.bias)
    return (kit.add_product(x, last, kit.gated(gate.proj, normed)),)


def residual(kit: "Toolkit", layers: tuple[Any, ...], x: Tensor, time: Tensor) -> Tensors:
    first_norm, first, second_norm, second, shortcut = layers
    require(time.shape == (len(x), first.out_channels))
    hidden = _convolve(first, kit.group_norm(first_norm, x, silu=True))
    hidden = _convolve(second, kit.group_norm(second_norm, hidden, silu=True, bias=first.bias, time=time))
    if not isinstance(shortcut, nn.Conv2d):
        return (kit.add_into(hidden, x, second.bias),)
    return (kit.add_into(hidden, F.linear(x, shortcut.weight.flatten(1)), second.bias, shortcut.bias),)


def upsample(kit: "Toolkit", block: Any, x: Tensor, like: Tensor | None = None) -> Tensors:
    conv = block.conv
    require(conv.kernel_size == (3, 3) and conv.padding == (1, 1) and conv.padding_mode == "zeros")
    if like is not None and like.shape[:2] != (2 * x.shape[1], 2 * x.shape[2]):
        return (channels_last(conv(F.interpolate(channels_first(x), like.shape[:2]))),)
    return (kit.add_into(kit.upsample(x, channels_last(conv.weight)), None, conv.bias),)


def last_layers(kit: "Toolkit", block: Any, x: Tensor) -> Tensors:
    norm, _, conv = block
    return (channels_last(conv(channels_first(kit.group_norm(norm, x, silu=True)))),)


def last_norm(kit: "Toolkit", block: Any, x: Tensor) -> Tensors:
    return (kit.group_norm(block, x, silu=False),)


def _convolve(conv: Any, x: Tensor) -> Tensor:
    """Convolve without the bias, which the next kernel adds on its way."""
    require(conv.padding_mode == "zeros")
    return channels_last(F.conv2d(channels_first(x), conv.weight, None, conv.stride, conv.padding)).contiguous()


def require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError("Our kernels do not cover these settings.")
