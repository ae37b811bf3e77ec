"""Finding code in a network that is neither the host's nor PyTorch's."""

import functools
import types
from typing import Any

from torch import nn

from ...cuda.torch_api import has_global_hooks
from .watch import METHODS

Packages = str | tuple[str, ...]


def find_patches(network: nn.Module, package: Packages, idle_hooks: str | None = None) -> dict[nn.Module, str]:
    """Describe each layer's patch. Such code may depend on the step, so it can be neither skipped nor repeated.

    `idle_hooks` names a module whose forward hooks are known to do nothing in this call.
    """
    layers = dict(network.named_modules())
    if has_global_hooks():
        return dict.fromkeys(layers.values(), "a global forward hook is set")
    by_class = {kind: _patch_of_class(kind, package) for kind in set(map(type, layers.values()))}
    patches = {}
    for path, layer in layers.items():
        # What is set on the network itself wraps the call from outside, and runs as ever.
        own = patch_on(layer, package, idle_hooks) if path else None
        if patch := by_class[type(layer)] or (own and f"{path} {own}"):
            patches[layer] = patch
    return patches


def find_patch(network: nn.Module, package: Packages) -> str | None:
    """The first patch anywhere, on the network itself too."""
    own = patch_on(network, package)
    return f"{type(network).__name__} {own}" if own else next(iter(find_patches(network, package).values()), None)


def _patch_of_class(kind: type, package: Packages) -> str | None:
    methods = [getattr(kind, name) for name in METHODS if hasattr(kind, name)]
    foreign = next(filter(None, (foreign_origin(code, package) for code in [kind, *methods])), None)
    return foreign and f"{kind.__name__} runs code from {foreign}"


def foreign_origin(code: Any, package: Packages) -> str | None:
    """The module that defines a function, class or callable object, unless it is in `package` or in torch."""
    while isinstance(code, functools.partial | types.MethodType):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    # functools.wraps copies __module__, but cannot disguise the globals.
    name = (
        code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else getattr(code, "__module__", None)
    )
    own = (package,) if isinstance(package, str) else package
    return None if f"{name}.".startswith(tuple(f"{each}." for each in (*own, "torch"))) else str(name)


def patch_on(layer: nn.Module, package: Packages, idle_hooks: str | None = None) -> str | None:
    """What is set on this one module, as the end of a sentence."""
    if layer._forward_pre_hooks or any(_is_active(hook, idle_hooks) for hook in layer._forward_hooks.values()):
        return "has a forward hook"
    if isinstance(layer, nn.Dropout) and layer.training and layer.p > 0:
        return "is in training mode"
    for name, value in vars(layer).items():
        if not callable(value):
            continue
        method = getattr(type(layer), name, None)
        if callable(method) and value != types.MethodType(method, layer):
            return f"has its {name} replaced"
        if foreign := foreign_origin(value, package):
            return f"runs code from {foreign}"
    return None


def _is_active(hook: Any, idle_hooks: str | None) -> bool:
    return idle_hooks is None or foreign_origin(hook, ()) != idle_hooks
