"""Scanning the host's code for a UNet, whose blocks are not traced, for the options that it can look at."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ...graph.closures import nested_in
from ..guards.patches import Packages, foreign_origin


class _Scanner:
    """The methods of some layers, and the functions of the host's models that they can reach by name."""

    def __init__(self, classes: Iterable[type], package: Packages) -> None:
        self._package = package
        self.words: set[str] = set()
        self._seen: set[Any] = set()
        bases = {base for kind in classes for base in kind.__mro__ if base not in (nn.Module, object)}
        self._models = tuple({".".join(base.__module__.split(".")[:2]) for base in bases} - {"torch.nn"})
        for base in bases if self._models else ():
            for name in vars(base).keys() - {"__init__"} if base.__module__.startswith(self._models) else ():
                self._read(vars(base)[name])

    def _read(self, function: Any) -> None:
        if not isinstance(function, types.FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        if foreign_origin(function, self._package):
            return
        for cell in function.__closure__ or ():
            self._read(_contents(cell))
        if function.__globals__["__name__"].startswith(self._models):
            codes = [function.__code__, *nested_in(function.__code__)]
            self.words |= {word for code in codes for word in _strings_in(code.co_consts)}
            self._follow(function.__globals__, {name for code in codes for name in code.co_names}, set())

    def _follow(self, names: dict[str, Any], used: set[str], modules: set[str]) -> None:
        """Read the functions that some names lead to, also through dots, as far as they are among the host's models."""
        for value in (names[name] for name in used & names.keys()):
            if not isinstance(value, types.ModuleType):
                self._read(value)
            elif value.__name__ not in modules and any(_are_kin(value.__name__, each) for each in self._models):
                self._follow(vars(value), used, modules | {value.__name__})


def _are_kin(module: str, other: str) -> bool:
    return module.startswith(other) or other.startswith(f"{module}.")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _strings_in(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)
        elif isinstance(constant, str):
            yield constant


@functools.lru_cache(32)
def _words_of(classes: frozenset[type], package: Packages) -> set[str]:
    return _Scanner(classes, package).words


def option_reader(network: nn.Module, package: Packages) -> Callable[[str], bool]:
    """Tell whether the host's code for a network names an option. It looks once, when it is first asked."""
    words = functools.cache(lambda: _words_of(frozenset(map(type, network.modules())), package))
    return lambda option: option in words()
