"""Frozen dataclasses to and from JSON, and stable ids for them."""

import dataclasses
import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def optional(default: T, key: str = "") -> T:
    """Return a field that is left out of the JSON while it has its default, so that adding it changes no id."""
    return dataclasses.field(default=default, metadata={"optional": True} | ({"key": key} if key else {}))  # type: ignore[operator]


def stored_as(key: str, default: Any = dataclasses.MISSING) -> Any:
    """Return a field that has another name in the JSON."""
    return dataclasses.field(default=default, metadata={"key": key})


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, default=_fields, sort_keys=True, indent=indent)


def _fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {_key(f): value for f, value in values if not ("optional" in f.metadata and value == f.default)}


def _key(field: dataclasses.Field) -> str:
    return field.metadata.get("key", field.name)


def digest(*values: Any) -> str:
    return hashlib.sha256(to_json(values).encode()).hexdigest()[:24]


def from_plain(kind: type[T], value: Any) -> T:
    """Rebuild `kind` from parsed JSON. Raises TypeError where the data has another shape."""
    return _reader(kind)(value)  # type: ignore[arg-type]


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return the function that converts JSON to a type. Reading annotations costs far more than converting."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, _expect(list, value)))
    if origin is dict:
        entry = _reader(arguments[1])
        return lambda value: {key: entry(each) for key, each in _expect(dict, value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        readers = {_key(field): (field.name, _reader(hints[field.name])) for field in dataclasses.fields(kind)}

        def record(value: Any) -> Any:
            if isinstance(value, kind):
                return value
            given = _expect(dict, value)
            return kind(**{name: read(given[key]) for key, (name, read) in readers.items() if key in given})

        return record
    return functools.partial(_expect, (int, float) if kind is float else kind)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"unexpected value {value!r:.60}")
    return value


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
