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
    before = [(block, vars(block).get("forward")) for block in blocks]
    try:
        for block, _ in before:
            vars(block)["forward"] = functools.partial(family.rule(block).forward, run, block)
        yield
    finally:
        for block, forward in before:
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward
