"""Standing in for what a block calls out to, while the host's own code of the block runs."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..cuda.torch_api import CALL_OVERRIDE
from .block import FUNCTION, LAYER, OPERATOR
from .signature import named

Hook = Callable[..., Any]
"""(target, what would have been called, *its arguments) to its result."""


@contextmanager
def hooked(block: nn.Module, targets: Iterable[str], hook: Hook) -> Iterator[None]:
    """For layers and functions. Objects come with the arguments, where the caller replaces them."""
    with ExitStack() as stack:
        for target in targets:
            kind, _, name = target.partition(" ")
            if kind == LAYER:
                layer = block.get_submodule(name)
                table, key, original = vars(layer), CALL_OVERRIDE, vars(layer).get(CALL_OVERRIDE) or layer._call_impl
            elif kind in (FUNCTION, OPERATOR):
                owner, key = name.rsplit("." if "." in name.partition(":")[2] else ":", 1)
                original, table = named(name), vars(named(owner))
            else:
                continue
            stack.enter_context(with_entries(table, {key: functools.partial(hook, target, original)}))
        yield


@contextmanager
def with_entries(table: dict[str, Any], entries: dict[str, Any]) -> Iterator[None]:
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries.keys() - before.keys():
            del table[key]
        table.update(before)
