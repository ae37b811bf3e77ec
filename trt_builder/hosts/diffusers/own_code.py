"""Networks of the user's own classes. No constructor is known, so the build process is handed their blocks.

Those go with the request, as a pickle without weights, and are never stored: a manifest stays plain data.
"""

import argparse
import base64
import functools
import inspect
import io
import pickle
import re
import sys
import types
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...core.errors import UnsupportedModel, summary
from ...core.host import Host
from ...core.records import digest
from ...models.layers import lies_under
from ...models.replica import Storage, replica_of
from ...models.settings import is_setting
from ...models.transformers import HELD
from ...runtime.block.patches import unknown_layers
from ...runtime.guards.patches import foreign_origin
from .host import HOST

_BLOCKS, _PACKAGES = "blocks", "packages"
_HOOKS = "_diffusers_hook", "_hf_hook", "_old_forward"
_NOT_HELD = {*vars(nn.Module()), *_HOOKS, HELD, "forward"}
_PLAIN = int, float, complex, str, bytes, type(None)
_NAMESPACES = types.SimpleNamespace, argparse.Namespace


def packages_of(blocks: Iterable[nn.Module]) -> tuple[str, ...]:
    """Return the packages, other than diffusers' and PyTorch's, that define some blocks."""
    origins = filter(None, (foreign_origin(type(block), HOST.packages) for block in blocks))
    return tuple(sorted({origin.partition(".")[0] for origin in origins}))


def host_for(blocks: list[nn.Module]) -> Host:
    """Return the host whose own code includes these blocks', and whose settings carry them to a build."""
    host = host_from({_PACKAGES: " ".join((code := OwnCode(blocks)).packages)})
    replicas = (replica_of(x, Storage({}, {}), "float32", "", _HOOKS, [*unknown_layers(x, host)]) for x in blocks)
    try:
        pickled = _without_values(nn.ModuleList(replicas), code.packages)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UnsupportedModel(
            f"This model's blocks cannot be handed to the build process ({summary(error)}). Keep that object elsewhere."
        ) from error
    return replace(host, settings=host.settings | {_BLOCKS: base64.b64encode(pickled).decode()})


def host_from(settings: dict[str, str]) -> Host:
    return replace(HOST, package=(*HOST.packages, *settings.get(_PACKAGES, "").split()), settings=settings)


def blocks_from(settings: dict[str, str]) -> nn.Module:
    if _BLOCKS not in settings:
        raise UnsupportedModel("This engine is for a script's own classes. Delete it, and run that script again.")
    return pickle.loads(base64.b64decode(settings[_BLOCKS]))


def _without_values(blocks: nn.Module, packages: Iterable[str]) -> bytes:
    """Pickle blocks. The user's own files go with them, so that their globals have the values that they have now."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Tensor) and not value.is_meta:
                return value.detach().to("meta").__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return super().reducer_override(value)

    with ExitStack() as stack:
        for module in (
            sys.modules[x] for x in {*packages} & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
        ):
            if not re.search("(site|dist)-packages", getattr(module, "__file__", None) or ""):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file := io.BytesIO()).dump(blocks)
    return file.getvalue()


class OwnCode:
    """What the user's blocks compute from and no trace guards: code, globals, and the objects that they hold."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        """Each block gets a checksum of what it holds, so that only those that hold the same are of one kind."""
        self.packages = packages_of(blocks)
        self._held = {block: self._held_by(block) for block in blocks if self.packages}
        self._classes = list(dict.fromkeys(type(layer) for block in blocks for layer in block.modules()))
        for block, places in self._held.items():
            vars(block)[HELD] = digest(self._described([table[name] for table, name in places], set()))

    def leave(self) -> None:
        for block in self._held:
            vars(block).pop(HELD, None)

    def state(self) -> str:
        """Return a checksum, which is the same in each run of a script for as long as all of that is."""
        held = (table.get(name) for places in self._held.values() for table, name in places)
        return digest(self._described([*self._classes, *held], set()))

    def _held_by(self, block: nn.Module) -> list[tuple[dict[str, Any], str]]:
        def is_unguarded(layer: nn.Module, name: str, value: Any) -> bool:
            return not isinstance(value, _PLAIN) if is_setting(layer, name) else self._is_own(type(layer))

        found = (
            (layer, *item) for layer in block.modules() for item in vars(layer).items() if item[0] not in _NOT_HELD
        )
        return [(vars(layer), name) for layer, name, value in found if is_unguarded(layer, name, value)]

    def _is_own(self, value: Any) -> bool:
        return lies_under(str(foreign_origin(value, ())), self.packages)

    def _described(self, value: Any, seen: set[int]) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple):
            return [self._described(each, seen) for each in value]
        name = value.__name__ if inspect.isroutine(value) and hasattr(value, "__name__") else type(value).__name__
        if id(value) in seen:
            return name
        seen.add(id(value))
        return [name, *(self._described(each, seen) for each in self._parts(value))]

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case list():
                return value
            case dict():
                return value.items()
            case set() | frozenset():
                return sorted(map(repr, value))
            case types.CodeType():
                return value.co_code, value.co_names, value.co_consts
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case types.MethodType():
                return value.__func__, value.__self__
            case functools.partial():
                return value.func, value.args, value.keywords
            case types.FunctionType() if self._is_own(value):
                cells = (cell.cell_contents for cell in value.__closure__ or ())
                return value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *self._globals_of(value)
            case types.FunctionType():
                return [vars(value).get("__wrapped__")]
            case type() if self._is_own(value):
                own = (each for each in vars(value).items() if each[0] == "__call__" or not each[0].startswith("__"))
                return value.__name__, *value.__bases__, *own
            case type() | types.ModuleType():
                return [value.__name__]
            case Tensor() | nn.Module():
                return [type(value)]
        if not hasattr(value, "__dict__"):
            return [re.sub(r"0x\w+", "", repr(value))]
        # Another library's object, such as a logger, may lead to all that it has.
        is_deep = self._is_own(type(value)) or isinstance(value, _NAMESPACES)
        return [type(value), *(each for each in vars(value).items() if is_deep or isinstance(each[1], _PLAIN))]

    def _globals_of(self, function: types.FunctionType) -> list[Any]:
        """Return what a function names in its module, and in those of the user's modules that it names."""
        codes, tables, found = [function.__code__], [function.__globals__], []
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        for table in tables:
            found += (own := [table[name] for code in codes for name in code.co_names if name in table])
            modules = (x for x in own if isinstance(x, types.ModuleType) and lies_under(x.__name__, self.packages))
            tables += [vars(x) for x in modules if not any(vars(x) is known for known in tables)]
        return found
