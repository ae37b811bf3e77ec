"""Listing the code that an object of a host's may run between two steps."""

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from ..runtime.guards.patches import foreign_origin

FUNCTIONS = types.FunctionType, types.MethodType, functools.partial


def code_of(owner: Any) -> list[Any]:
    """Return its class and its methods, with any that a patch has set on the class, on a base or on the object."""
    tables = map(vars, (*type(owner).__mro__, owner))
    return [type(owner), *(each for table in tables for each in table.values() if isinstance(each, FUNCTIONS))]


def foreign_origins(code: Iterable[Any], packages: tuple[str, ...]) -> set[str]:
    """Return the modules that define `code`, other than those of `packages`, of PyTorch and of Python itself."""
    origins = filter(None, (foreign_origin(each, packages) for each in code))
    return {origin for origin in origins if origin.partition(".")[0] not in sys.stdlib_module_names}
