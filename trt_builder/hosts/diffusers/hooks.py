"""Getting inside the hooks with which diffusers offloads a module, or caches its results."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...cuda.torch_api import CALL_OVERRIDE
from ...models.transformer.taps import with_entries
from ...runtime.interception import OurForward, with_forwards


def innermost(module: Any) -> tuple[dict[str, Any], str]:
    """The table and the name under which its hooks keep the forward that they wrap."""
    state = vars(module)
    if first := next(iter(getattr(state.get("_diffusers_hook"), "_fn_refs", ())), None):
        return vars(first), "forward" if first.original_forward is None else "original_forward"
    return state, "_old_forward" if "_hf_hook" in state and "_old_forward" in state else "forward"


def execution_device(module: Any) -> torch.device | None:
    """Where its hooks bring it."""
    state = vars(module)
    hooks = getattr(state.get("_diffusers_hook"), "hooks", {}).values()
    devices = [hook.group.onload_device for hook in hooks if hasattr(hook, "group")]
    return next(iter(devices), getattr(state.get("_hf_hook"), "execution_device", None))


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
                    if hooked not in self._calls:  # Guards look for the same object at each call.
                        self._calls[hooked] = OurForward(lambda call, *args, **kwargs: call(*args, **kwargs), hooked)
                    stack.enter_context(with_forwards({block: None}))
                    stack.enter_context(with_entries(vars(block), {CALL_OVERRIDE: self._calls[hooked]}))
                    stack.enter_context(with_entries(table, {name: block._call_impl}))
            yield
