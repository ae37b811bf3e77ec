"""Our place among ComfyUI's wrappers of a network, and of a layer."""

import functools
from collections.abc import Callable
from typing import Any


def innermost(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Move a wrapper inside those that later nodes add, which a replay would otherwise skip."""

    def outer(executor: Any, *args: Any, **kwargs: Any) -> Any:
        ours, later = functools.partial(wrapper, executor), executor.wrappers[executor.idx + 1 :]
        run = type(executor).new_class_executor(ours, executor.class_obj, later).execute if later else ours
        return run(*args, **kwargs)

    return outer


def wrapped_forward(layer: Any) -> tuple[dict[str, Any], str] | None:
    """See `Host.wrapped_forward`. Each bypass LoRA wraps the forward that it has found on the layer."""
    from .private_api import BYPASS_LORAS, missing

    if missing(BYPASS_LORAS):
        return None
    from comfy.weight_adapter.bypass import BypassForwardHook

    forward, hook = layer.forward, None
    while getattr(forward, "__func__", None) is BypassForwardHook._bypass_forward:
        forward = (hook := forward.__self__).original_forward
    return (vars(hook), "original_forward") if hook and forward == type(layer).forward.__get__(layer) else None
