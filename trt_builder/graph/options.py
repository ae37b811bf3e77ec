"""The table of options that a host hands to its blocks, and the entries of it that a trace depends on."""

from collections.abc import Collection, Sequence
from typing import Any

OPTIONS, ATTENTION_OPTION = "transformer_options", "optimized_attention_override"
Options = dict[str, Any]

BY_KEY, WHOLE = "/", "/*"
"""After a name: that option is a table, of which single entries were looked up, or of which all were.

By itself, `WHOLE` says that all of the call's options were read."""
IDLE = "-"
"""Before a name: that option does not count among all, since blocks only hand it on."""


class Table(dict[str, Any]):
    """A subclass of this stands in for a table of options while a block is traced."""


def options_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Options | None:
    return next((each for each in (kwargs.get(OPTIONS), *reversed(args)) if type(each) is dict), None)


def entries_read(options: Options, names: Collection[str]) -> Options:
    """Return the entries that a trace which has read `names` depends on. A table without any counts as absent."""
    if WHOLE in names:
        return {
            key: options[key] for key in sorted(key for key in options if type(key) is str) if IDLE + key not in names
        }
    found = {}
    for key in sorted(options.keys() & names):
        value = options[key]
        if isinstance(value, dict) and key + BY_KEY in names and key + WHOLE not in names:
            value = {each: value[each] for each in sorted(value.keys() & names) if not _is_empty(value[each])}
            if not value:
                continue
        found[key] = value
    return found


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list) and not value


def every_option(idle: Collection[str]) -> set[str]:
    """Return the names with which `entries_read` takes all options but the `idle` ones."""
    return {WHOLE, *(IDLE + name for name in idle)}
