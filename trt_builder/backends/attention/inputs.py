"""Finishing an attention's queries and keys, for the tactics that take them in 16 bits."""

from torch import Tensor

from ...kernels.attention.operands import Operand, Operands
from ...kernels.int8_operators import triton_multiplies_int8


def finished(operand: Operand, is_last_use: bool = False) -> Tensor:
    """Return (batch, tokens, heads, size), normed and rotated."""
    if operand.is_plain or not (operand.x.is_meta or triton_multiplies_int8(operand.x.device)):
        return operand.in_pytorch()
    from ...kernels.attention import rope

    return rope.finish(operand, in_place=is_last_use and operand.is_spare)


def by_head(given: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the arguments of `scaled_dot_product_attention`."""
    q, k, v = (x.transpose(1, 2) for x in (finished(given.q), finished(given.k), given.v))
    return q, k, v, given.mask if given.mask is None else given.mask[:, None, None]
