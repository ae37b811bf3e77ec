"""Finding code in a network that is neither the host's nor PyTorch's."""

import functools
import types
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...core.reasons import Code, Reason
from ...cuda.torch_api import has_global_hooks
from ...models.layers import lies_under
from ..interception import OurForward
from .watch import METHODS

Packages = str | tuple[str, ...]


def find_patch(layers: Mapping[str, nn.Module], package: Packages, idle_hooks: str | None = None) -> Reason | None:
    """Return the first patch on any of `layers`, by path. Such code may depend on the step, so it is never skipped.

    `idle_hooks` names a module whose forward hooks are known to do nothing in this call.
    """
    if has_global_hooks():
        return Code.GLOBAL_HOOK()
    by_class = (patch_of_class(kind, package) for kind in dict.fromkeys(map(type, layers.values())))
    own = (patch_on(layer, package, idle_hooks, path or type(layer).__name__) for path, layer in layers.items())
    return next(filter(None, by_class), None) or next(filter(None, own), None)


def patch_of_class(kind: type, package: Packages) -> Reason | None:
    methods = [getattr(kind, name) for name in METHODS if hasattr(kind, name)]
    foreign = next(filter(None, (foreign_origin(code, package) for code in [kind, *methods])), None)
    return Code.FOREIGN_CODE(kind.__name__, foreign) if foreign else None


def foreign_origin(code: Any, package: Packages) -> str | None:
    """Return the module that defines a function, class or callable object, unless it is in `package` or in torch."""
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


def patch_on(
    layer: nn.Module, package: Packages, idle_hooks: str | None = None, name: str = "the layer"
) -> Reason | None:
    """Return the first patch that is set on this one module. `name` is what a reason calls the module."""
    if layer._forward_pre_hooks or any(_is_active(hook, idle_hooks) for hook in layer._forward_hooks.values()):
        return Code.HOOK(name)
    if isinstance(layer, nn.Dropout) and layer.training and layer.p > 0:
        return Code.TRAINING_MODE(name)
    return next(iter(replaced_on(layer, package, name).values()), None)


def replaced_on(layer: nn.Module, package: Packages, name: str = "the layer") -> dict[str, Reason]:
    """Return the attributes of a module that override a method, or that are callables of other packs."""
    found = {}
    for key, value in vars(layer).items():
        if not callable(value) or isinstance(value, OurForward) or key == "extra_repr":  # torchao sets that.
            continue
        if callable(method := getattr(type(layer), key, None)) and value != types.MethodType(method, layer):
            found[key] = Code.METHOD_REPLACED(name, key)
        elif foreign := foreign_origin(value, package):
            found[key] = Code.FOREIGN_CODE(name, foreign)
    return found


def _is_active(hook: Any, idle_hooks: str | None) -> bool:
    return idle_hooks is None or foreign_origin(hook, ()) != idle_hooks
