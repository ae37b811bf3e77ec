"""A product and the GELU after it in one of cuBLAS's kernels. Inductor would write the product out and read it back."""

from typing import Any

import torch
from torch import Tensor, fx

from .operators import define

_ATEN = torch.ops.aten
_RESHAPES = _ATEN.view.default, _ATEN._unsafe_view.default

define(
    "addmm_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor",
    lambda *given: torch._addmm_activation(*given, use_gelu=True),
    lambda bias, x, weight: x.new_empty(x.shape[0], weight.shape[1]),
)


def fuse_activations(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_ATEN.gelu.default):
        source: Any = node.args[0]
        while only_reader(source) and source.target in _RESHAPES:
            source = source.args[0]
        if node.kwargs.get("approximate") == "tanh" and _has_an_epilogue(source):
            source.target = torch.ops.trt_builder.addmm_gelu.default
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            module.graph.erase_node(node)
    module.recompile()


def only_reader(node: fx.Node) -> fx.Node | None:
    readers = [user for user in node.users if user.target is not _ATEN.sym_size.int]
    return readers[0] if len(readers) == 1 else None


def _has_an_epilogue(product: Any) -> bool:
    """On the CPU, that kernel has the other form of GELU."""
    if product.target is not _ATEN.addmm.default or not only_reader(product) or product.kwargs:
        return False
    result: Tensor = product.meta["val"]
    return result.is_cuda and result.dtype.itemsize == 2
