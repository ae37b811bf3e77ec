"""A GELU joins the product before it. Inductor would write the product out and read it back."""

from typing import Any

from torch import fx

from ...cuda.epilogues import ADDMM_GELU
from .rewriting import aten, calls_of, is_call, only_reader, replace


def fuse_gelu(module: fx.GraphModule) -> None:
    for gelu in calls_of(module, aten.gelu.default):
        source = gelu.args[0]
        while only_reader(source) and is_call(source, aten.view.default, aten._unsafe_view.default):
            source = source.args[0]
        if gelu.kwargs.get("approximate") == "tanh" and _has_an_epilogue(source):
            source.target = ADDMM_GELU
            replace(gelu, gelu.args[0])


def _has_an_epilogue(product: Any) -> bool:
    """Tell whether cuBLAS can add a GELU to a product. On the CPU that kernel has the other form of GELU."""
    if not is_call(product, aten.addmm.default) or not only_reader(product) or product.kwargs:
        return False
    return product.meta["val"].is_cuda and product.meta["val"].dtype.itemsize == 2
