"""A product of 16-bit matrices with its result in float32, as an operator that plans can call."""

import torch
from torch import Tensor

from .operators import define


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    product = torch.mm(rows, weight.T, out_dtype=torch.float32) if x.is_cuda else rows.float() @ weight.float().T  # type: ignore[call-overload]
    return product.unflatten(0, x.shape[:-1])


define(
    "wide_product(Tensor x, Tensor weight) -> Tensor",
    _wide_product,
    lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0], dtype=torch.float32),
)
WIDE_PRODUCT = torch.ops.trt_builder.wide_product.default
