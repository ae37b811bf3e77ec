"""Which attention ComfyUI is set to, by a flag or by a node."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....backends.tactic import EXACT, Method
from ....core.reasons import Code, Reason
from ....graph.options import ATTENTION_OPTION
from ....kernels.attention.operands import Operands, Sparsity
from ....runtime.guards.patches import foreign_origin
from .sparse_attention import captured_by, is_due, sparsity_under

ATTENTION_NAMES = ("optimized_attention",)
# Nobody asks for xformers: ComfyUI takes it if it is there. Both compute what the tuner's kernels do.
_PLAIN = ("attention_pytorch", "attention_xformers")
_INT8, _SOL = "attention_comfy_kitchen_int8", "attention_comfy_kitchen_sol"


@dataclass(frozen=True)
class HostAttention:
    """One of ComfyUI's own functions. See `Host.attention`."""

    function: Callable[..., Tensor]
    tau: float | None = None
    """Where a file has chosen sparse attention."""
    under_the_sparse_node: bool = False
    """Then `function` serves what the node leaves dense, as it does all of a UNet's attentions."""

    @property
    def is_sparse(self) -> bool:
        return self.under_the_sparse_node or self.function.__name__ == _SOL

    @property
    def is_int8(self) -> bool:
        return self.function.__name__ == _INT8

    def is_exact(self, options: dict[str, Any], tokens: int) -> bool:
        """Tell whether this call's attentions over so many tokens are the plain one."""
        return self.function.__name__ in _PLAIN and not (self.under_the_sparse_node and is_due(options, tokens))

    def method(self, options: dict[str, Any], given: Operands) -> Method | None:
        if self.under_the_sparse_node and (sparsity := sparsity_under(options, given)):
            return sparsity
        if self.tau is not None and given.mask is None and given.q.x.shape == given.k.x.shape:
            return Sparsity(self.tau)
        return {_INT8: "int8", **dict.fromkeys(_PLAIN, EXACT)}.get(self.function.__name__)

    def __call__(self, block: Any, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        return self.function(q, k, v, heads, attn_precision=getattr(block, "attn_precision", None), **hints)


def attention_under(options: dict[str, Any]) -> HostAttention | Reason | None:
    """See `Host.attention`."""
    from comfy.ldm.modules import attention

    chosen = by_flag = attention.optimized_attention
    if foreign := _foreign(by_flag):
        return Code.FUNCTION_REPLACED(foreign, "optimized_attention")
    if ATTENTION_OPTION in options:
        override = options[ATTENTION_OPTION]
        if "previous" in (node := captured_by(override, "override")):
            below = attention_under({ATTENTION_OPTION: node["previous"]} if node["previous"] else {})
            if isinstance(below, Reason) or (below and below.under_the_sparse_node):
                return below if isinstance(below, Reason) else Code.OTHER_ATTENTION("a second sparse attention node")
            return HostAttention(below.function if below else by_flag, under_the_sparse_node=True)
        # ComfyUI's own node sets a closure over nothing but the function.
        cells = list(getattr(override, "__closure__", None) or ())
        ours = len(cells) == 1 and not foreign_origin(override, "comfy.model_patcher")
        chosen = cells[0].cell_contents if ours else override
        if foreign := _foreign(chosen) or (None if ours else "a node"):
            return Code.OTHER_ATTENTION(foreign)
    return None if chosen.__name__ in _PLAIN and by_flag.__name__ in _PLAIN else HostAttention(chosen)


def preferred_by(layer: Any, options: dict[str, Any]) -> HostAttention | Reason | None:
    """See `Host.preferred_attention`. An override goes before the file's choice."""
    function = vars(layer).get("function")
    if function is None or ATTENTION_OPTION in options:
        return None
    bare = function.func if isinstance(function, functools.partial) else function
    if foreign := _foreign(bare):
        return Code.OTHER_ATTENTION(foreign)
    settings = function.keywords if isinstance(function, functools.partial) else {}
    return HostAttention(bare, settings["tau"] if bare.__name__ == _SOL and settings.keys() == {"tau"} else None)


def is_attention(function: Any) -> bool:
    from comfy.ldm.modules import attention

    return function is attention.optimized_attention


def own_attention(options: dict[str, Any]) -> HostAttention | None:
    return found if isinstance(found := attention_under(options), HostAttention) else None


def plain_attention(wrapped: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Attend by PyTorch's kernel. As an override, this undoes a flag."""
    from comfy.ldm.modules.attention import attention_pytorch

    return attention_pytorch(*args, **kwargs)


def _foreign(function: Any) -> str | None:
    """Return the pack that an attention comes from. Packs wrap theirs in ComfyUI's own decorator."""
    origin = foreign_origin(function, "comfy.ldm.modules.attention") or foreign_origin(
        inspect.unwrap(function), "comfy"
    )
    return origin or (None if inspect.isfunction(function) else type(function).__name__)
