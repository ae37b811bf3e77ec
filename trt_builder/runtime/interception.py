"""Putting our forwards on the host's blocks for the length of one call."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from ..models.family import Family
from ..models.parts import Run


class OurForward(functools.partial):
    """A forward that guards do not take for a patch."""


def attached(run: Run, family: Family, blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    return with_forwards({block: OurForward(run.enter, family.rule(block).forward, block) for block in blocks})


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any] | None]) -> Iterator[None]:
    """None stands for the class's own. Other models share these modules, so no trace is left on them afterwards."""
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
