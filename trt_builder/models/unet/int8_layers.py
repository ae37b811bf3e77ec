"""A UNet in INT8: the layers of its transformer blocks that read the image's tokens. All else stays in 16 bits."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...core.host import Architecture
from ...graph.part import layer_at
from ...kernels.int8_operators import group_for
from ...weights.formats import INT8, formats_in
from ...weights.formats.int8 import suits
from ..replica import StoredLinear

_ROUNDED = ["attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0", "attn2.to_q", "attn2.to_out.0"]
_ROUNDED += ["ff.net.0.proj", "ff.net.2"]


def in_int8(architecture: Architecture) -> Architecture:
    storage = [{"dtypes": {f"{name}.weight": INT8.dtypes[0] for name in _ROUNDED}}]
    return replace(architecture, label=f"{architecture.label} INT8", config=architecture.config | {"storage": storage})


def is_in_int8(architecture: Architecture) -> bool:
    return INT8 in formats_in(architecture)


def arguments_of(architecture: Architecture) -> dict[str, Any]:
    """Return the arguments of the network's class."""
    return {name: value for name, value in architecture.config.items() if name != "storage"}


def rounded_layers(network: nn.Module) -> dict[str, Any]:
    blocks = ((path, x) for path, x in network.named_modules() if type(x).__name__ == "BasicTransformerBlock")
    layers = {f"{path}.{name}": layer_at(block, name) for path, block in blocks for name in _ROUNDED}
    return {path: layer for path, layer in layers.items() if suits(layer)}


def settings_for(layer: Any) -> dict[str, int]:
    return {"group": group_for(layer.in_features), "scales": layer.out_features}


def empty_like(layer: Any) -> StoredLinear:
    """Return an INT8 layer with the bias of `layer`, and its own weights on the meta device."""
    rounded = StoredLinear(layer.in_features, layer.out_features, INT8, False, settings_for(layer))
    for name, width, dtype in (("weight", layer.in_features, torch.int8), ("weight_scale", 1, torch.float32)):
        empty = torch.empty(layer.out_features, width, dtype=dtype, device="meta")
        setattr(rounded, name, nn.Parameter(empty, requires_grad=False))
    rounded.register_parameter("bias", layer.bias)
    return rounded
