"""Tables that keep only what was used last."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def keep_recent(table: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Store `value` as the newest entry, and drop the oldest if that makes more than `limit`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
    return value
