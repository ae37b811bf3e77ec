"""Scanning the host's code for a block: which options it can look at, and whether another pack has replaced some."""

import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import nn

from ...core.lru import keep_recent
from .patches import Packages, foreign_origin

_MAX_SCANNERS = 32
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class BytecodeScanner:
    """The methods of some layers, and the functions of the host's models that they can reach by name."""

    def __init__(self, classes: Iterable[type], package: Packages, skipped: tuple[str, ...] = ()) -> None:
        """Names that begin with one of `skipped` are not followed."""
        self._package, self._skipped = package, skipped
        self.modules: set[str] = set()
        self.words: set[str] = set()
        self.foreign: str | None = None
        self._seen: set[Any] = set()
        self._names: list[tuple[Any, str, Any]] = []
        bases = {base for kind in classes for base in kind.__mro__ if base not in (nn.Module, object)}
        self._models = tuple({".".join(base.__module__.split(".")[:2]) for base in bases} - {"torch.nn"})
        for base in bases if self._models else ():
            for name in vars(base).keys() - {"__init__"} if base.__module__.startswith(self._models) else ():
                self._follow(vars(base), name)

    def changed(self) -> bool:
        return any(names.get(name) is not value for names, name, value in self._names)

    def _follow(self, names: Any, name: str) -> None:
        value = names[name]
        if callable(value) and not isinstance(value, type) and not name.startswith(self._skipped):
            self._names.append((names, name, value))
            self._read(value, name)

    def _read(self, function: Any, name: str) -> None:
        if origin := foreign_origin(function, self._package):
            file = getattr(getattr(function, "__code__", None), "co_filename", None)
            file = file or getattr(sys.modules.get(origin), "__file__", None)
            if file and not file.startswith((*_LIBRARIES, "<frozen")):
                self.foreign = f"{origin} has replaced the host's {name}"
            return
        if not isinstance(function, types.FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        for cell in function.__closure__ or ():
            if isinstance(inner := _contents(cell), types.FunctionType):
                self._read(inner, name)
        if function.__globals__["__name__"].startswith(self._models):
            self.modules.add(function.__globals__["__name__"])
            codes = list(_nested(function.__code__))
            self.words |= {word for code in codes for word in _words(code.co_consts)}
            self._follow_all(function.__globals__, {name for code in codes for name in code.co_names}, set())

    def _follow_all(self, names: dict[str, Any], used: set[str], modules: set[str]) -> None:
        """Also through dotted names, as far as they stay among the host's models."""
        for name in used & names.keys():
            value = names[name]
            if not isinstance(value, types.ModuleType):
                self._follow(names, name)
            elif value.__name__ not in modules and any(_are_kin(value.__name__, each) for each in self._models):
                self._follow_all(vars(value), used, modules | {value.__name__})


def _are_kin(module: str, other: str) -> bool:
    return module.startswith(other) or other.startswith(f"{module}.")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _words(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


_scanners: dict[Hashable, BytecodeScanner] = {}


def scanner_for(classes: frozenset[type], package: Packages, skipped: tuple[str, ...] = ()) -> BytecodeScanner:
    """Scans again only when one of the functions has been replaced."""
    scanner = _scanners.get(key := (classes, package, skipped))
    if scanner is None or scanner.changed():
        scanner = keep_recent(_scanners, key, BytecodeScanner(*key), _MAX_SCANNERS)
    return scanner


def option_reader(network: nn.Module, package: Packages) -> Callable[[str], bool]:
    """Tells whether the host's code for a network names an option. It looks once, when it is first asked."""
    words = functools.cache(lambda: scanner_for(frozenset(map(type, network.modules())), package).words)
    return lambda option: option in words()
