"""INT8 products as operators in a plan: comfy-kitchen's, or two of ours in its place."""

import importlib
import operator
from typing import Any

import torch
from torch import Tensor, fx

from .operators import define

_DTYPES = torch.float32, torch.float16, torch.bfloat16
"""In the order of comfy-kitchen's codes."""
_ATEN = torch.ops.aten
_OURS = torch.ops.trt_builder


def _kernels(name: str) -> Any:
    return importlib.import_module(f"..kernels.{name}", __package__)


def _like_quantized(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _like_product(x: Tensor, rows: Tensor, weight: Tensor, columns: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)


define(
    "int8_rows(Tensor x, int group) -> (Tensor, Tensor)",
    lambda *given: _kernels("int8").quantize(*given),
    _like_quantized,
)
define(
    "int8_product(Tensor x, Tensor rows, Tensor weight, Tensor columns, Tensor? bias, ScalarType dtype) -> Tensor",
    lambda *given: _kernels("int8_products").product(*given),
    _like_product,
)


def hosts_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, group: int) -> Tensor:
    rotation = (True, group) if group > 1 else ()
    return torch.ops.comfy_kitchen.int8_linear(x.contiguous(), weight, scale, bias, _DTYPES.index(x.dtype), *rotation)


def use_own_kernels(module: fx.GraphModule) -> None:
    """Layers that read one tensor share its rounding."""
    graph, rounded = module.graph, {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.comfy_kitchen.int8_linear.default):
        given: Any = dict(enumerate(node.args))
        x, group = given[0], given.get(6, 256) if given.get(5) else 1
        source = x.args[0] if x.target is _ATEN.clone.default else x
        with graph.inserting_before(node):
            if (source, group) not in rounded:
                both = graph.call_function(_OURS.int8_rows.default, (x, group))
                rounded[source, group] = [graph.call_function(operator.getitem, (both, at)) for at in range(2)]
        node.target = _OURS.int8_product.default
        node.args = *rounded[source, group], given[1], given[2], given[3], _DTYPES[given[4]]
    graph.eliminate_dead_code()
    module.recompile()
