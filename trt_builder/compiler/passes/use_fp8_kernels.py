"""cuBLAS's FP8 product becomes ours, which can take in what follows it."""

from typing import Any

from torch import fx

from ...kernels.int8_operators import PRODUCT
from .rewriting import FP8_ROUNDING, aten, call_before, calls_of, is_call, only_reader, replace


def use_fp8_kernels(module: fx.GraphModule) -> None:
    """Replace each FP8 product. Those that read one tensor, and have no scale for it, share its rounding."""
    rounded: dict[Any, fx.Node] = {}
    for product in calls_of(module, aten._scaled_mm.default):
        x, transposed, rows, columns = product.args[:4]
        shaped: Any = only_reader(product)
        if is_call(shaped, aten.view.default) and is_call(transposed, aten.permute.default):
            if is_call(rows, aten.new_ones.default):
                x = rounded.setdefault(_before_rounding(x), x)
            x = call_before(shaped, aten.view.default, x, [*shaped.args[1][:-1], x.meta["val"].shape[-1]])
            bias, dtype = dict(enumerate(product.args)).get(4), product.meta["val"].dtype
            replace(shaped, call_before(shaped, PRODUCT, x, rows, transposed.args[0], columns, bias, dtype))


def _before_rounding(rounded: Any) -> fx.Node:
    node = rounded
    for target in reversed(FP8_ROUNDING):
        if not is_call(node, target):
            return rounded
        node = node.args[0]
    return node
