"""Putting our forwards on the host's blocks for the length of one call."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..core.overrides import with_entries
from ..models.traced import TracedFamily


class OurForward(functools.partial):
    """A forward that guards do not take for a patch."""

    @classmethod
    def on(cls, block: nn.Module, function: Callable[..., Any], *args: Any) -> "OurForward":
        """Return `function(*args, block, ...)`. To other packs it has the signature and names of the block's own."""
        ours = cls(function, *args, block)
        vars(ours)["__wrapped__"] = types.MethodType(type(block).forward, block)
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


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """Set forwards for a while, None for the class's own. Other models share the modules, so no trace is left."""
    changes = [(vars(module), vars(module).get("forward"), ours) for module, ours in forwards.items()]
    try:
        for state, _, ours in changes:
            _set_forward(state, ours)
        yield
    finally:
        for state, before, ours in changes:
            if state.get("forward") is ours:  # Else a patch has set its own meanwhile.
                _set_forward(state, before)


def _set_forward(state: dict[str, Any], forward: Any) -> None:
    if forward is None:
        state.pop("forward", None)
    else:
        state["forward"] = forward
