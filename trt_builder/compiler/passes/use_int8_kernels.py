"""An INT8 layer becomes our rounding, which Inductor fuses with what comes before, and our product."""

from typing import Any

import torch
from torch import fx

from ...kernels.int8_operators import DTYPES, PRODUCT, ROTATED, ROUNDER, STORED
from .rewriting import aten


def use_int8_kernels(module: fx.GraphModule) -> None:
    """Replace each INT8 layer. Those that read one tensor share its rounding."""
    graph, rounded = module.graph, {}
    for node in [node for node in graph.nodes if getattr(node.target, "__name__", "") == "int8_linear.default"]:
        given: Any = dict(enumerate(node.args))
        x, group = given[0], given.get(6, 256) if given.get(5) else 1
        x = x.args[0] if x.target is aten.clone.default else x
        with graph.inserting_before(node):
            if (x, group) not in rounded:
                turned = graph.call_function(ROTATED, (x, group)) if group > 1 else x
                rounded[x, group] = [STORED(each).node for each in _rounded(fx.Proxy(turned))]
        node.target = PRODUCT
        bias = given[3].args[0] if getattr(given[3], "target", None) is aten._to_copy.default else given[3]
        node.args = *rounded[x, group], given[1], given[2], bias, DTYPES[given[4]]


def _rounded(rows: Any) -> tuple[Any, Any]:
    """Round as `kernels.int8.quantize` does. A NaN has the largest bits, so its row's scale is NaN too."""
    convert, bits = torch.ops.prims.convert_element_type.default, aten.view.dtype
    rows = convert(rows, torch.float32)
    largest = aten.amax.default(aten.bitwise_and.Scalar(bits(rows, torch.int32), 0x7FFFFFFF), [-1])
    scales = bits(largest, torch.float32) / 127 + 1e-30
    return convert(bits(rows * aten.unsqueeze.default(1 / scales, -1) + ROUNDER, torch.int32), torch.int8), scales
