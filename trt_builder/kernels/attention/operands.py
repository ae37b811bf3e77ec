"""What an attention is given, with the PyTorch form of all that our kernels do to it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

HEAD_SIZES = 64, 128
"""Those that our kernels take."""
BLOCK = 64
"""The tokens in a block of sparse attention."""


@dataclass(frozen=True)
class Operand:
    """Queries or keys, with the RMS norm and the rotary embedding that are still to be applied to them."""

    x: Tensor
    """(batch, tokens, heads, size). Only the last axis has to be contiguous."""
    eps: float | None = None
    """For a norm over each head."""
    factors: Tensor | None = None
    """(batch, tokens), in float32, for a norm over all heads."""
    weight: Tensor | None = None
    """(heads or 1, size)."""
    table: Tensor | None = None
    """(batch or 1, tokens, heads or 1, pairs, 2, 2): a matrix for each pair. Later channels stay as they are."""
    split: bool = False
    """A pair is channels `i` and `i + pairs`, and else `2i` and `2i + 1`."""
    is_spare: bool = False
    """Nothing reads `x` after the attention, so the result may take its place."""

    @property
    def is_plain(self) -> bool:
        return self.eps is None and self.factors is None and self.weight is None and self.table is None

    def of_heads(self, heads: slice) -> "Operand":
        def some(tensor: Any, axis: int) -> Any:
            return tensor if tensor is None or tensor.shape[axis] == 1 else tensor[(slice(None),) * axis + (heads,)]

        return replace(self, x=self.x[:, :, heads], weight=some(self.weight, 0), table=some(self.table, 2))

    def in_pytorch(self) -> Tensor:
        """Return the finished queries or keys."""
        if self.is_plain:
            return self.x
        x = self.x.float()
        if self.eps is not None:
            x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.factors is not None:
            x = x * self.factors[..., None, None]
        if self.weight is not None:
            x = x * self.weight
        if self.table is not None:
            table, width, axis = self.table, 2 * self.table.shape[-3], -2 if self.split else -1
            a, b = x[..., :width].unflatten(-1, (2, -1) if self.split else (-1, 2)).unbind(axis)
            turned = [table[..., row, 0] * a + table[..., row, 1] * b for row in range(2)]
            x = torch.cat([torch.stack(turned, axis).flatten(-2), x[..., width:]], -1)
        return x.to(self.x.dtype)


class Operands(NamedTuple):
    """Keys and values may have fewer heads than the queries. Each then serves a run of those."""

    q: Operand
    k: Operand
    v: Tensor
    """(batch, keys, heads, size)."""
    mask: Tensor | None = None
    """(batch or 1, keys): whether each key counts, or what is added to its scores."""

    def of_heads(self, first: int, count: int) -> "Operands":
        """Return some of the keys' heads, with the queries that they serve."""
        group, own = self.q.x.shape[2] // self.v.shape[2], slice(first, first + count)
        q = self.q.of_heads(slice(first * group, (first + count) * group))
        return Operands(q, self.k.of_heads(own), self.v[:, :, own], self.mask)


@dataclass(frozen=True)
class Sparsity:
    """The settings of Sol-Attn (arXiv 2607.24027), by the names of comfy-kitchen's `sol_attn`."""

    tau: float
    """A block of keys is attended to exactly if its mean score is so many standard deviations above the mean."""
    sink_blocks: tuple[int, int] = (0, 0)
    """The range of key blocks that all queries attend to exactly."""
    sink_q: tuple[int, int] = (0, 0)
    """The range of query blocks that attend to all keys exactly."""
    token_aug: int = 0
    """So many single keys from the other blocks are attended to exactly too."""
    topk_ratio: float = 0.0
    """In place of `tau`: the share of blocks that is exact."""


def in_rows(x: Tensor) -> Tensor:
    """Return a tensor whose last axis is contiguous, and whose rows are aligned as vector loads need them."""
    is_aligned = not any(each % 8 for each in (*x.stride()[:-1], x.storage_offset()))
    return x if x.stride(-1) == 1 and is_aligned else x.contiguous()
