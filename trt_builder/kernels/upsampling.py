"""Doubling an image and then convolving it, in 4/9 of the arithmetic.

After doubling, a 3x3 window sees only 2x2 distinct pixels. So the two steps are one transposed 4x4 convolution of the
small image, whose weights are sums of the nine.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

_SIDE = 64


def upsample(x: Tensor, weight: Tensor) -> Tensor:
    """Double an image and convolve it. `weight` is (outputs, 3, 3, inputs)."""
    inputs, outputs = x.shape[-1], len(weight)
    folded = x.new_empty(inputs, 4, 4, outputs)
    grid = 16, triton.cdiv(inputs, _SIDE), triton.cdiv(outputs, _SIDE)
    launch(_fold, grid, folded, weight, inputs, outputs, side=_SIDE)
    doubled = F.conv_transpose2d(x.permute(0, 3, 1, 2), folded.permute(0, 3, 1, 2), stride=2, padding=1)
    return doubled.permute(0, 2, 3, 1).contiguous()


@triton.jit
def _fold(out: tl.tensor, weight: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, side: tl.constexpr) -> None:
    # As a tensor: the interpreter of Triton 3.9 turns a mask into integers if it joins one to a scalar's.
    tap = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    source = tl.program_id(1) * side + tl.arange(0, side)[:, None]
    target = tl.program_id(2) * side + tl.arange(0, side)[None, :]
    inside = (source < inputs) & (target < outputs)
    total = tl.zeros((side, side), tl.float32)
    for corner in tl.static_range(4):
        row, column = 2 - tap // 4 + corner // 2, 2 - tap % 4 + corner % 2
        exists = (row >= 0) & (row < 3) & (column >= 0) & (column < 3)
        total += tl.load(weight + (target * 9 + row * 3 + column) * inputs + source, inside & exists, 0.0)
    tl.store(out + (source * 16 + tap) * outputs + target, total, inside)
