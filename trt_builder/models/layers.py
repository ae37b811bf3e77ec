"""Calling and copying the host's layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def own_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the host's forward, whatever is set on the instance."""
    return type(block).forward(block, *args, **kwargs)


def stand_in(block: nn.Module, **changes: Any) -> nn.Module:
    """Return a shallow copy of `block` with some layers or settings changed. It shares all weights."""
    duplicate = copy.copy(block)
    duplicate._modules = dict(block._modules)
    for name, value in changes.items():
        setattr(duplicate, name, value)
    return duplicate


def lies_under(path: str, layers: Sequence[str]) -> bool:
    return any(path == layer or path.startswith(f"{layer}.") for layer in layers)
