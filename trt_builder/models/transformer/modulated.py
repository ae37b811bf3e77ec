"""What the parts of the diffusion transformers share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.errors import NotCovered
from ..parts import Tensors


def modulation(layer: Any, vector: Tensor) -> Tensor:
    """From (batch, width) to the shifts, scales and gates, side by side."""
    return layer(F.silu(vector))


def spread(values: Tensor, x: Tensor) -> Tensors:
    """Those of `modulation`, each fit to multiply the tokens `x`."""
    width = x.shape[-1]
    return tuple(values[:, None, start : start + width] for start in range(0, values.shape[-1], width))


def modulate(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return norm(x) * (1 + scale) + shift


def by_head(norm: Any, x: Tensor, heads: int) -> Tensor:
    return norm(x.unflatten(-1, (heads, -1))).flatten(2)


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """Turn each pair of a head's channels. `rotations` has a flat 2x2 matrix for each token and pair."""
    matrices = rotations.unflatten(-1, (1, -1, 2, 2)).float()
    pairs = x.unflatten(-1, (-1, rotations.shape[-1] // 4, 1, 2)).float()
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).flatten(2).to(x.dtype)


def joined(first: Tensors, second: Tensors) -> Tensors:
    """The queries, keys and values of two streams as those of one."""
    return tuple(torch.cat(pair, 1) for pair in zip(first, second, strict=True))


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise NotCovered(reason)
