"""An INT8 layer becomes our rounding, which Inductor fuses with what comes before, and our product."""

from typing import Any

import torch
from torch import Tensor, fx

from ...kernels.int8_operators import DTYPES, PRODUCT, ROTATED, ROUNDER, STORED
from .rewriting import aten, only_reader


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
        _take_in_the_sum(node)


def _rounded(rows: Any) -> tuple[Any, Any]:
    """Round as `kernels.int8.quantize` does. A NaN has the largest bits, so its row's scale is NaN too."""
    convert, bits = torch.ops.prims.convert_element_type.default, aten.view.dtype
    rows = convert(rows, torch.float32)
    largest = aten.amax.default(aten.bitwise_and.Scalar(bits(rows, torch.int32), 0x7FFFFFFF), [-1])
    scales = bits(largest, torch.float32) / 127 + 1e-30
    return convert(bits(rows * aten.unsqueeze.default(1 / scales, -1) + ROUNDER, torch.int32), torch.int8), scales


def _take_in_the_sum(product: Any) -> None:
    """Make `residual + gate * product`, or the same without a gate, the product's epilogue."""
    gated, gate = _reader(product, aten.mul.Tensor)
    total, residual = _reader(gated or product, aten.add.Tensor)
    if (both := _reader(product, aten.addcmul.default))[0] and both[0].args[0] is not product:
        total, residual, gate = both
    if total and _is_like(residual, product, ()) and (gate is None or _is_like(gate, product, (-2,))):
        with product.graph.inserting_before(total):
            whole = product.graph.call_function(product.target, (*product.args, gate, residual))
        whole.meta = total.meta
        total.replace_all_uses_with(whole)


def _reader(node: fx.Node, operator: Any) -> tuple[Any, ...]:
    """Return a node's only reader, if that is `operator` and reads it once, and that reader's other arguments."""
    reader = only_reader(node)
    if reader is None or reader.target is not operator or reader.kwargs or reader.args.count(node) > 1:
        return None, None
    return reader, *(each for each in reader.args if each is not node)


def _is_like(given: Any, product: fx.Node, shared: tuple[int, ...]) -> bool:
    """Tell whether a value has the product's dtype and shape, but for a length of 1 along the `shared` axes."""
    result, own = product.meta["val"], given.meta["val"] if isinstance(given, fx.Node) else given
    shape = [1 if axis in shared else size for axis, size in enumerate(result.shape, -result.ndim)]
    return isinstance(own, Tensor) and (own.dtype, str(list(own.shape))) == (result.dtype, str(shape))
