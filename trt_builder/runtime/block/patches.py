"""Finding other packs' code within a traced block. Each piece of it becomes the smallest call-out that holds it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...core.host import Host
from ...core.reasons import Code, Reason
from ...cuda.torch_api import CALL_OVERRIDE
from ...graph.call_outs import LAYER, METHOD, WRAPPER
from ...models.layers import lies_under
from ...models.replica import is_linear
from ...models.settings import is_setting, key_of
from ...weights.lease import why_unreadable
from ..guards.patches import patch_of_class, patch_on, replaced_on, unbound


def find_call_outs(block: nn.Module, host: Host, replaced: Mapping[str, Reason]) -> dict[str, Reason]:
    """Return the targets, each with its reason. `replaced` has the layers that call another pack's function."""
    smaller = {f"{METHOD} {key}": reason for key, reason in _methods_on(block, host).items()}

    def patch(path: str, layer: nn.Module) -> Reason | None:
        if reason := replaced.get(path) or (Code.LORA_AT_USE() if host.is_patched(layer) else None):
            return reason
        if (reason := patch_on(layer, host.package)) is None:
            return None
        if inner_forward(layer, host) and not why_unreadable(layer):
            smaller[f"{WRAPPER} {path}"] = reason
            return None
        methods = _methods_on(layer, host)
        if (
            not (layer._forward_hooks or layer._forward_pre_hooks)
            and methods
            and methods == replaced_on(layer, host.package)
        ):
            smaller.update({f"{METHOD} {key_of(path, key)}": each for key, each in methods.items()})
            return None
        return reason

    return {f"{LAYER} {path}": reason for path, reason in unknown_layers(block, host, patch).items()} | smaller


def unknown_layers(
    block: nn.Module, host: Host, patch: Callable[[str, nn.Module], Reason | None] = lambda path, layer: None
) -> dict[str, Reason]:
    """Return the outermost layers that run other code than the host's, or whose weights plans cannot read, and why."""
    found: dict[str, Reason] = {}
    by_class: Any = functools.cache(lambda kind: patch_of_class(kind, host.packages + host.layer_packages))
    for path, layer in list(block.named_modules())[1:]:
        if not lies_under(path, tuple(found)) and (
            reason := by_class(type(layer)) or patch(path, layer) or why_unreadable(layer)
        ):
            found[path] = reason
    return found


def inner_forward(layer: nn.Module, host: Host) -> tuple[dict[str, Any], str] | None:
    """Return where a linear layer's own forward is called from, if all other code runs around that."""
    others = replaced_on(layer, host.package).keys() - {CALL_OVERRIDE}  # A check has its hook there.
    if not is_linear(layer) or layer._forward_pre_hooks or others - {"forward"}:
        return None
    return host.wrapped_forward(layer) if others else (vars(layer), "forward")


def _methods_on(layer: nn.Module, host: Host) -> dict[str, Reason]:
    """Return the functions that other code has set on a layer of layers, other than its forward."""
    found = replaced_on(layer, host.package).items() if layer._modules else ()
    return {key: x for key, x in found if is_setting(layer, key) and inspect.isfunction(unbound(vars(layer)[key]))}
