"""Getting inside the hooks with which diffusers offloads a module, or caches its results."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ...core.overrides import with_entries
from ...cuda.torch_api import CALL_OVERRIDE
from ...runtime.guards.fingerprint import layers_of
from ...runtime.interception import OurForward, with_forwards
from ...weights.formats import is_linear

_GROUP, _CASTING = "group_offloading", "layerwise_casting"


def innermost(module: Any) -> tuple[dict[str, Any], str]:
    """Return the table and the name under which its hooks keep the forward that they wrap."""
    state = vars(module)
    if first := next(iter(getattr(state.get("_diffusers_hook"), "_fn_refs", ())), None):
        return vars(first), "forward" if first.original_forward is None else "original_forward"
    return state, "_old_forward" if "_hf_hook" in state and "_old_forward" in state else "forward"


def group_of(module: Any) -> Any:
    """Return what group offloading moves when the module is called, if anything."""
    return getattr(_hooks_of(module).get(_GROUP), "group", None)


def execution_device(module: Any) -> torch.device | None:
    """Return where its hooks bring it."""
    group = group_of(module)
    return group.onload_device if group else getattr(vars(module).get("_hf_hook"), "execution_device", None)


def device_of(network: Any) -> torch.device:
    """Return where a network lies. Under precision `int8`, some of its weights wait in RAM."""
    return next((weight.device for weight in network.parameters() if not weight.is_cpu), torch.device("cpu"))


def cast_to(layer: Any) -> torch.dtype | None:
    """Return what layerwise casting widens a layer's weights to for each call."""
    return getattr(_hooks_of(layer).get(_CASTING), "compute_dtype", None)


def has_hooks(network: Any) -> bool:
    """Tell whether any layer has a hook of diffusers or of accelerate."""
    return any("_diffusers_hook" in state or "_hf_hook" in state for state in map(vars, layers_of(network)))


def is_learning_the_order(network: Any) -> bool:
    """Tell whether offloading on a stream is still noting the order in which to prefetch the layers."""
    return f"lazy_prefetch_{_GROUP}" in _hooks_of(network)


def _hooks_of(module: Any) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


class HookedBlocks:
    def __init__(self) -> None:
        self._calls: dict[Any, OurForward] = {}

    @contextmanager
    def opened(self, blocks: Iterable[Any]) -> Iterator[None]:
        """Meanwhile their hooks run around the call, and not as the forward, so that ours can take that place."""
        with ExitStack() as stack:
            for block in blocks:
                (table, name), hooked = innermost(block), vars(block).get("forward")
                if table is not vars(block) and hooked and table[name] == type(block).forward.__get__(block):
                    stack.enter_context(with_forwards({block: None}))
                    stack.enter_context(with_entries(vars(block), {CALL_OVERRIDE: self._as_ours(hooked)}))
                    stack.enter_context(with_entries(table, {name: block._call_impl}))
            yield

    def without_layers_hooks(self, blocks: Iterable[Any]) -> AbstractContextManager[None]:
        """Meanwhile, guards take no layer for patched that is only offloaded or cast. In PyTorch its hooks run."""
        hooked = (layer for block in blocks for layer in layers_of(block)[1:] if _hooks_of(layer))
        idle = (x for x in hooked if _hooks_of(x).keys() <= ({_GROUP, _CASTING} if is_linear(x) else {_GROUP}))
        return with_forwards({layer: self._as_ours(vars(layer)["forward"]) for layer in idle})

    def _as_ours(self, hooked: Any) -> OurForward:
        """Wrap a hooked forward as ours, once: guards look for the same object at each call."""
        if hooked not in self._calls:
            self._calls[hooked] = OurForward(lambda call, *args, **kwargs: call(*args, **kwargs), hooked)
        return self._calls[hooked]
