"""Finding code in a network that is neither the host's nor PyTorch's."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...cuda.torch_api import has_global_hooks
from ...models.family import lies_under
from ..interception import OurForward
from .watch import METHODS

Packages = str | tuple[str, ...]
GLOBAL_HOOK = "a global forward hook is set"


def find_patch(layers: Mapping[str, nn.Module], package: Packages, idle_hooks: str | None = None) -> str | None:
    """The first patch on any of `layers`, by path. Such code may depend on the step, so it is never skipped.

    `idle_hooks` names a module whose forward hooks are known to do nothing in this call.
    """
    if has_global_hooks():
        return GLOBAL_HOOK
    by_class = (patch_of_class(kind, package) for kind in dict.fromkeys(map(type, layers.values())))
    own = ((path or type(layer).__name__, patch_on(layer, package, idle_hooks)) for path, layer in layers.items())
    return next(filter(None, by_class), None) or next((f"{path} {patch}" for path, patch in own if patch), None)


def patch_of_class(kind: type, package: Packages) -> str | None:
    methods = [getattr(kind, name) for name in METHODS if hasattr(kind, name)]
    foreign = next(filter(None, (foreign_origin(code, package) for code in [kind, *methods])), None)
    return foreign and f"{kind.__name__} runs code from {foreign}"


def foreign_origin(code: Any, package: Packages) -> str | None:
    """The module that defines a function, class or callable object, unless it is in `package` or in torch."""
    code = unbound(code)
    # functools.wraps copies __module__, but cannot disguise the globals.
    name = (
        code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else getattr(code, "__module__", None)
    )
    own = (package,) if isinstance(package, str) else package
    return None if lies_under(str(name), (*own, "torch")) else str(name)


def unbound(code: Any) -> Any:
    """Return what a partial or a bound method calls in the end."""
    while isinstance(code, functools.partial | types.MethodType):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def patch_on(layer: nn.Module, package: Packages, idle_hooks: str | None = None) -> str | None:
    """What is set on this one module, as the end of a sentence."""
    if layer._forward_pre_hooks or any(_is_active(hook, idle_hooks) for hook in layer._forward_hooks.values()):
        return "has a forward hook"
    if isinstance(layer, nn.Dropout) and layer.training and layer.p > 0:
        return "is in training mode"
    return replaced_on(layer, package)


def replaced_on(layer: nn.Module, package: Packages) -> str | None:
    for name, value in vars(layer).items():
        if not callable(value) or isinstance(value, OurForward):
            continue
        method = getattr(type(layer), name, None)
        if callable(method) and value != types.MethodType(method, layer):
            return f"has its {name} replaced"
        if foreign := foreign_origin(value, package):
            return f"runs code from {foreign}"
    return None


def _is_active(hook: Any, idle_hooks: str | None) -> bool:
    return idle_hooks is None or foreign_origin(hook, ()) != idle_hooks
