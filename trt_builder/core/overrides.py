"""Replacing entries of a table, or attributes of an object, for a while."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def with_entries(table: MutableMapping[str, Any], entries: Mapping[str, Any]) -> Iterator[None]:
    """Set entries for a while. An entry that other code has set meanwhile stays as that left it."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in [key for key, ours in entries.items() if _is_same(table.get(key, table), ours)]:
            if key in before:
                table[key] = before[key]
            else:
                del table[key]


def replaced(owner: Any, **attributes: Any) -> AbstractContextManager[None]:
    return with_entries(vars(owner), attributes)


def _is_same(value: Any, ours: Any) -> bool:
    """Tell whether an entry is still ours. The environment makes its strings anew at each read."""
    return value is ours or (type(value) is type(ours) is str and value == ours)
