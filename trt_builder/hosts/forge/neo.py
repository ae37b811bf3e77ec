"""Forge Neo as a host of transformers, whose blocks are traced."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...core.host import Host
from ...core.reasons import Code, Reason
from ...graph.options import OPTIONS
from ...runtime.guards.patches import foreign_origin
from ...weights.formats import NEO_GGUF, Kitchen
from ...weights.formats.kitchen import rounds_inputs
from .. import kitchen

PACKAGES = "backend", "modules_forge.packages", "comfy_kitchen", "einops"
PATCH_LISTS = "weight_function", "bias_function"
# Neo takes the first of these that is installed. All compute what the tuner's kernels do.
_EXACT = "attention_flash", "attention_xformers", "attention_pytorch", "attention_basic"
_CASTS = "backend.memory_management", "backend.stream", "backend.operations.weights_manual_cast"


def is_running() -> bool:
    return hasattr(sys.modules.get("backend.operations"), "ForgeWeights")


def host() -> Host:
    importlib.import_module("backend.operations")
    NEO_GGUF.code = sys.modules["backend.operations_gguf"]
    Kitchen.adopt(sys.modules.get("comfy_kitchen"))
    return Host(
        PACKAGES,
        is_patched=lambda layer: any(vars(layer).get(name) for name in PATCH_LISTS),
        rounds_inputs=rounds_inputs,
        attention=_chosen_attention,
        intercepting=_intercepting,
        attention_names=("attention_function",),
        is_attention=lambda function: function is _attention(),
        casts=_CASTS,
        names_replacements=True,
    )


@dataclass(frozen=True)
class _OwnAttention:
    """One that only Neo can compute, as SageAttention. See `Host.attention`."""

    function: Callable[..., Tensor]
    is_sparse = is_int8 = False

    def method(self, options: Any, given: Any) -> None:
        return None

    def __call__(self, block: Any, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        return self.function(q, k, v, heads, **hints)


def _attention() -> Any:
    return importlib.import_module("backend.attention").attention_function


def _chosen_attention(options: dict[str, Any]) -> _OwnAttention | Reason | None:
    if foreign := foreign_origin(function := _attention(), PACKAGES):
        return Code.FUNCTION_REPLACED(foreign, "attention_function")
    return None if function.__name__ in _EXACT else _OwnAttention(function)


def _intercepting(attend: Callable[..., Any], call_out: Callable[..., Any], mark: Any) -> AbstractContextManager[None]:
    """See `Host.intercepting`. No option changes Neo's attention, so a call without them is like any other."""
    return kitchen.intercepting("backend", _attention(), functools.partial(attend, **{OPTIONS: {}}), call_out, mark)
