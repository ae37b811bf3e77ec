"""Putting our forwards on the host's blocks for the length of one call."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from ..core.overrides import with_entries
from ..models.traced import TracedFamily
from ..store.manifest import METHOD_KEYWORD

_WIDER = 4
Method = Callable[..., Any] | None
"""What is set on a module, or None for its class's own."""


class OurForward(functools.partial):
    """A forward that guards do not take for a patch."""

    @classmethod
    def on(cls, block: nn.Module, function: Callable[..., Any], *args: Any, method: str = "") -> "OurForward":
        """Return `function(*args, block, ...)`. To other packs it has the signature and names of the block's own."""
        ours = cls(function, *args, block, **{METHOD_KEYWORD: method} if method else {})
        vars(ours)["__wrapped__"] = types.MethodType(getattr(type(block), method or "forward"), block)
        return ours

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


@contextmanager
def unfused(family: TracedFamily, network: nn.Module) -> Iterator[None]:
    """Meanwhile, the host's forward calls each of its blocks."""
    with ExitStack() as stack:
        for state in map(vars, network.modules() if family.fused_paths else ()):
            if flags := dict.fromkeys(filter(state.get, family.fused_paths), False):
                stack.enter_context(with_entries(state, flags))
        yield


def wider_slices(family: TracedFamily, network: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, the host's code between the blocks calls them on fewer slices, since each call costs Python."""
    names = vars(sys.modules[type(network).__module__]) if family.slice_budgets else {}
    return with_entries(names, {name: _WIDER * names[name] for name in names.keys() & family.slice_budgets})


def with_forwards(forwards: Mapping[nn.Module, Method]) -> AbstractContextManager[None]:
    return with_methods({(module, "forward"): ours for module, ours in forwards.items()})


@contextmanager
def with_methods(methods: Mapping[tuple[nn.Module, str], Method]) -> Iterator[None]:
    """Set methods for a while. Other models share the modules, so no trace is left."""
    changes = [(vars(module), name, vars(module).get(name), ours) for (module, name), ours in methods.items()]
    try:
        for state, name, _, ours in changes:
            _set(state, name, ours)
        yield
    finally:
        for state, name, before, ours in changes:
            if state.get(name) is ours:  # Else a patch has set its own meanwhile.
                _set(state, name, before)


def _set(state: dict[str, Any], name: str, method: Method) -> None:
    if method is None:
        state.pop(name, None)
    else:
        state[name] = method
