"""Comparing a lossy attention of ours with the host's kernel for the same method, on a real call's tensors."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.attention.inputs import by_head
from ...core.precisions import PRECISIONS
from ...kernels.attention.operands import Operand, Operands
from ...models.accuracy import Verdict, relative_error

TIMES_THE_HOST = 1.25
_HEADS, _QUERIES = 4, 256


def compare(result: Tensor, given: Operands, hosts: Callable[[Operands], Tensor] | None) -> Verdict:
    """Judge a result by some heads and queries. With no kernel of the host's, precision `int8` gives the limit."""
    (_, tokens, heads, _), key_heads = result.shape, given.v.shape[2]
    rows, group, samples = slice(None, None, tokens // _QUERIES | 1), heads // key_heads, list[list[Tensor]]()
    for head in range(0, key_heads, math.ceil(key_heads / _HEADS)):
        some = given.of_heads(head, 1)  # In PyTorch, since our kernels would be compiled anew for one head.
        q, k, v, mask = by_head(some := some._replace(q=Operand(some.q.in_pytorch()), k=Operand(some.k.in_pytorch())))
        k, v = (x.float().expand(-1, group, -1, -1) for x in (k, v))
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        exact = F.scaled_dot_product_attention(q[:, :, rows].float(), k, v, mask).transpose(1, 2)
        ours = result[:, rows, head * group : (head + 1) * group]
        samples.append([exact, ours, *([hosts(some)[:, rows].clone()] if hosts else [])])
    exact, *others = (torch.cat(some, 2) for some in zip(*samples, strict=True))
    error, *theirs = (relative_error(each, exact) for each in others)
    return Verdict(error, TIMES_THE_HOST * theirs[0] if theirs else PRECISIONS["int8"].block_limit)
