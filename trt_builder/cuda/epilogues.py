"""A product and the GELU after it in one of cuBLAS's kernels, as an operator that plans can call."""

import torch

from .operators import define

define(
    "addmm_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor",
    lambda *given: torch._addmm_activation(*given, use_gelu=True),
    lambda bias, x, weight: x.new_empty(x.shape[0], weight.shape[1]),
)
ADDMM_GELU = torch.ops.trt_builder.addmm_gelu.default
