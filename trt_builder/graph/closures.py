"""Functions that a model makes for its blocks, as a name and the values that they have captured."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..core.errors import NotCovered
from ..core.reasons import Code

_LOCALS = ".<locals>."
Captured = tuple[tuple[Any, ...], tuple[Any, ...] | None, dict[str, Any] | None]
"""A closure's free variables, its defaults, and the defaults of its keywords."""


def name_of(function: types.FunctionType) -> str | None:
    """Return "module:qualname" if that tells the function's code apart, and the code rebinds no free variable."""
    name = f"{function.__globals__.get('__name__')}:{function.__qualname__}"
    return name if _LOCALS in name and _code_named(name) is function.__code__ else None


def captured_by(function: types.FunctionType) -> Captured | None:
    """Return None while one of its variables is unset."""
    try:
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:
        return None
    return cells, function.__defaults__, function.__kwdefaults__


def closure(name: str, captured: Captured) -> types.FunctionType:
    """Undo `name_of` and `captured_by`."""
    (module, _, qualname), (cells, defaults, keywords) = name.partition(":"), captured
    if (code := _code_named(name)) is None:
        raise NotCovered(Code.MISSING_NAME(name))
    made = types.FunctionType(code, vars(sys.modules[module]), None, defaults, tuple(map(types.CellType, cells)))
    made.__qualname__, made.__kwdefaults__ = qualname, keywords
    return made


@functools.cache
def _code_named(name: str) -> types.CodeType | None:
    module, _, qualname = name.partition(":")
    outer: Any = sys.modules.get(module)
    for each in qualname.partition(_LOCALS)[0].split("."):
        outer = getattr(outer, each, None)
    nested = nested_in(outer.__code__) if isinstance(outer, types.FunctionType) else ()
    found = [code for code in nested if code.co_name == qualname.rpartition(".")[2]]
    if len(found) != 1:
        return None
    stores = (each.argval for each in dis.get_instructions(found[0]) if each.opname == "STORE_DEREF")
    return found[0] if set(stores).isdisjoint(found[0].co_freevars) else None


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_in(constant)
