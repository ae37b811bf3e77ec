"""The arguments or the result of a call, split into a signature and the tensors, sizes and objects that fill it."""

import enum
import functools
import json
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCovered
from ..core.reasons import Code
from ..core.records import dtype_name
from ..store.vocabulary import is_class, is_closure, is_function
from . import closures
from .complex_numbers import Pairs
from .options import Options, Table

Signature = tuple[Any, ...]
"""A tag and its content. Positive whole numbers count as sizes, and are left out like the lengths of axes."""

_CONSTANTS = {bool: "bool", int: "int", float: "float", str: "str", type(None): "none"}
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_ACTIVATIONS = "activations", "ACTIVATIONS"
"""The tables in which the host's modules keep theirs."""
_MAX_DEPTH = 8
_SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", torch.Size: "tuple"}


class Unknown(NotCovered, TypeError):
    """Traced code has looked into an `Opaque`."""


class Opaque:
    """The tracer's stand-in for an object that cannot be described. It can be called, and handed on."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise Unknown(Code.UNKNOWN_OBJECT(f"{name} of an argument"))


@dataclass
class Leaves:
    """What a signature leaves out, in the order in which it is met."""

    package: tuple[str, ...] = ()
    """Objects of the classes in these packages are looked into."""
    objects: list[Any] = field(default_factory=list)
    """All others. One list serves a whole call of a block."""
    options: Callable[[Options], tuple[int, Options] | None] = lambda table: None
    """For a table of options: 0 for the call's own or else the number of a copy, and the entries that count."""
    model: str = ""
    """The module whose closures are looked into, if they have captured nothing but data."""
    members: Mapping[int, str] = field(default_factory=dict)
    """The paths of the block's own layers, and of the objects that those hold, by their ids."""
    tensors: list[Tensor] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)

    @property
    def sizes(self) -> tuple[Any, ...]:
        return (*(size for tensor in self.tensors for size in tensor.shape), *self.numbers)

    def split(self, value: Any, depth: int = 0) -> Signature:
        kind, inner = type(value), functools.partial(self.split, depth=depth + 1)
        if kind is Pairs or (isinstance(value, Tensor) and value.is_complex()):
            return "complex", inner(torch.view_as_real(value))
        if isinstance(value, Tensor):
            if (at := _index(self.tensors, value)) is not None:
                return "again", at
            self.tensors.append(value)
            return "tensor", value.ndim, dtype_name(value.dtype)
        if kind is torch.SymInt or (kind is int and value > 0):
            self.numbers.append(value)
            return ("size",)
        if kind in _CONSTANTS:
            return _CONSTANTS[kind], value
        if kind is torch.dtype:
            return "dtype", dtype_name(value)
        if id(value) in self.members:
            return "member", self.members[id(value)]
        if isinstance(value, enum.Enum) and kind.__module__.partition(".")[0] in self.package:
            return "enum", f"{kind.__module__}:{kind.__qualname__}.{value.name}"
        if kind in _FUNCTIONS and (function := _name_of(value)):
            return "function", function
        if depth < _MAX_DEPTH:
            if kind in _SEQUENCES:
                return _SEQUENCES[kind], *map(inner, value)
            if kind is dict or isinstance(value, Table):
                if (options := self.options(value)) is not None:
                    return "options", options[0], _entries(options[1].items(), inner)
                if all(type(key) in _CONSTANTS for key in value):
                    return "dict", _entries(value.items(), inner)
            if kind is types.FunctionType and value.__module__ == self.model and (closure := closures.name_of(value)):
                captured = closures.captured_by(value)
                if is_closure(closure) and captured and self._is_data(captured):
                    return "closure", closure, inner(captured)
            if self._is_plain(value):
                name = f"{kind.__module__}:{kind.__qualname__}"
                if isinstance(value, tuple):
                    return "named tuple", name, *map(inner, value)
                return "object", name, _entries(_attributes(value), inner)
        if (at := _index(self.objects, value)) is None:
            at = len(self.objects)
            self.objects.append(value)
        return "opaque", at

    def replaced(self, value: Any, others: Mapping[int, Any], depth: int = 0) -> Any:
        """Return `value` with other objects for those of some ids. Whatever holds none of them stays itself."""
        if id(value) in others or depth == _MAX_DEPTH:
            return others.get(id(value), value)
        kind = type(value)
        if kind is dict and self.options(value) is None:
            items = list(value.items())
        elif kind in _SEQUENCES or self._is_plain(value):
            items = list(enumerate(value)) if isinstance(value, list | tuple) else _attributes(value)  # type: ignore[arg-type]
        else:
            return value
        new = {key: self.replaced(item, others, depth + 1) for key, item in items}
        if all(new[key] is item for key, item in items):
            return value
        if isinstance(value, list | tuple):
            return getattr(kind, "_make", kind)(new.values())
        return new if kind is dict else _instance(kind, new)

    def _is_data(self, value: Any) -> bool:
        if type(value) in _SEQUENCES:
            return all(map(self._is_data, value))
        if isinstance(value, dict):
            return self.options(value) is not None or all(map(self._is_data, value.values()))
        return isinstance(value, Tensor | torch.SymInt) or type(value) in _CONSTANTS

    def _is_plain(self, value: Any) -> bool:
        kind = type(value)
        hosts = kind.__module__.partition(".")[0] in self.package and is_class(f"{kind.__module__}:{kind.__qualname__}")
        return (hosts or kind is types.SimpleNamespace) and _is_record(kind) and not callable(value)


def join(
    signature: Signature,
    tensors: Sequence[Any],
    numbers: Iterable[Any],
    objects: Callable[[Any], Any],
    options: Callable[[int, Options], Options] | None = None,
) -> Any:
    """Undo `Leaves.split`. `objects` is given an object's number, or a member's path."""
    options = options or dict[int, Options]().setdefault
    return _Joining(tensors, iter(tensors), iter(numbers), objects, options).made(signature)


@dataclass
class _Joining:
    """A closure that called itself would be a reference cycle, and hold the tensors until the next collection."""

    tensors: Sequence[Any]
    fresh: Iterator[Any]
    sizes: Iterator[Any]
    objects: Callable[[Any], Any]
    options: Callable[[int, Options], Options]

    def made(self, node: Signature) -> Any:
        match node:
            case ("tensor", *_):
                return next(self.fresh)
            case ("again", at):
                return self.tensors[at]
            case ("complex", pairs):
                return torch.view_as_complex(self.made(pairs))
            case ("size",):
                return next(self.sizes)
            case ("list", *items):
                return list(map(self.made, items))
            case ("tuple", *items):
                return tuple(map(self.made, items))
            case ("dict", pairs):
                return self._entries(pairs)
            case ("options", copy, pairs):
                return self.options(copy, self._entries(pairs))
            case ("dtype", name):
                return getattr(torch, name)
            case ("function", name):
                return named(name)
            case ("enum", name) if isinstance(member := named(name), enum.Enum):
                return member
            case ("named tuple", name, *items):
                return tuple.__new__(_record_class(name), map(self.made, items))
            case ("object", name, pairs):
                return _instance(_record_class(name), self._entries(pairs))
            case ("closure", name, captured):
                return closures.closure(name, self.made(captured))
            case ("opaque" | "member", at):
                return self.objects(at)
        return node[1]

    def _entries(self, pairs: Any) -> dict[Any, Any]:
        return {key: self.made(each) for key, each in pairs}


def tensor_types(signature: Any) -> Iterator[tuple[int, torch.dtype]]:
    """Return the rank and dtype of each tensor."""
    if signature[:1] == ("tensor",) and len(signature) == 3:
        yield signature[1], getattr(torch, signature[2])
    else:
        for item in signature:
            yield from tensor_types(item) if isinstance(item, tuple) else ()


def filled(signature: Signature, sizes: Iterable[Any], make: Callable[..., Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Turn `Leaves.sizes` into the numbers, and into tensors that come from `make(shape, dtype)`."""
    rest = iter(sizes)
    return [make(tuple(next(rest) for _ in range(rank)), dtype) for rank, dtype in tensor_types(signature)], list(rest)


def from_json(text: str) -> Signature:
    return as_tuples(json.loads(text))


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def member_of(block: Any, path: str) -> Any:
    """Return a layer, or an object that a layer holds."""
    parent, _, name = path.rpartition(".")
    if not path:
        return block
    layer = block.get_submodule(parent)
    return layer._modules[name] if name in layer._modules else vars(layer)[name]


def named(name: str) -> Any:
    """Return what "module:name" stands for now. Nothing is imported."""
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for each in filter(None, path.split(".")):
        found = found[each] if type(found) is dict else getattr(found, each)
    return found


def _name_of(function: Any) -> str | None:
    """Return "module:name" for one of the vocabulary's functions. A trace then calls whatever has that name."""
    for module in ("torch.nn.functional", function.__module__):
        names = getattr(sys.modules.get(module), "__dict__", {})
        listed = {f"{table}.{key}": x for table in _ACTIVATIONS for key, x in _table(names.get(table)).items()}
        for name, found in ({function.__name__: names.get(function.__name__)} | listed).items():
            if found is function and is_function(f"{module}:{name}"):
                return f"{module}:{name}"
    return None


def _table(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def _entries(entries: Iterable[tuple[Any, Any]], split: Callable[[Any], Signature]) -> tuple[Any, ...]:
    return tuple((key, split(value)) for key, value in entries)


def _is_record(kind: type) -> bool:
    """Tell whether an instance can be made, and dropped, without running any code of its class."""
    simple = kind.__new__ is object.__new__ or hasattr(kind, "_fields") or kind is types.SimpleNamespace
    return simple and not hasattr(kind, "__del__")


def _record_class(name: str) -> Any:
    kind = named(name)
    if not (isinstance(kind, type) and f"{kind.__module__}:{kind.__qualname__}" == name and _is_record(kind)):
        raise NotCovered(Code.UNKNOWN_OBJECT(name))
    return kind


def _index(items: list[Any], wanted: Any) -> int | None:
    for at, item in enumerate(items):
        if item is wanted:
            return at
    return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    own = [(name, getattr(value, name)) for name in slots if hasattr(value, name) and not name.startswith("__")]
    return [*own, *getattr(value, "__dict__", {}).items()]


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    """Make an instance without its `__init__`, which has run on these values before."""
    made = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made
