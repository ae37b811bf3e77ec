"""A copy that Inductor cannot see through, as an operator that plans can call."""

import torch

from .operators import define

define("table(Tensor x) -> Tensor", torch.clone, torch.empty_like)
TABLE = torch.ops.trt_builder.table.default
