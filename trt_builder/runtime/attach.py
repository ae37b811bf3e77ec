"""Putting our forwards on the host's blocks for the length of one call."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..families.family import Family
from ..families.parts import Run


@contextmanager
def attached(run: Run, family: Family, blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Other models share these blocks, so no trace is left on them afterwards."""
    changes = [
        (vars(block), vars(block).get("forward"), functools.partial(run.enter, family.rule(block).forward, block))
        for block in blocks
    ]
    try:
        for state, _, ours in changes:
            state["forward"] = ours
        yield
    finally:
        for state, before, ours in changes:
            if state.get("forward") is ours:  # Else a patch has set its own meanwhile.
                del state["forward"]
                if before is not None:
                    state["forward"] = before
