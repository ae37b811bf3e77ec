"""What a block's code reads while it is traced: options, settings and source files. Those become the trace's guards."""

import functools
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import nn

from ...core.errors import NotCovered
from ...core.reasons import Code
from ...graph.options import BY_KEY, WHOLE, Options, Table, every_option
from ...models.layers import lies_under
from ...models.settings import is_setting, key_of
from ...runtime.guards.code import on_each_call


class Reads:
    """One serves all attempts at a trace."""

    def __init__(self, block: nn.Module, packages: tuple[str, ...], foreign: Collection[str] = ()) -> None:
        """`foreign` has the settings whose values this process could not take over from the host."""
        self._paths = {id(layer): path for path, layer in block.named_modules()}
        self._is_the_hosts, self._foreign = functools.cache(functools.partial(lies_under, layers=packages)), foreign
        self.modules: set[str] = set()
        """The host's modules whose code has run."""
        self._options: set[str] = set()
        self.settings: set[str] = set()

    def options(self, idle: Collection[str]) -> set[str]:
        """Return the names for `entries_read`. Code that goes through the whole table has read every option."""
        return every_option(idle) if WHOLE in self._options else self._options - set(idle)

    def table(self, entries: Options) -> Options:
        """Return a table of options that notes its reads here."""
        own = {key: _Table(self, value, key) if type(value) is dict else value for key, value in entries.items()}
        return _Table(self, own)

    def note_option(self, name: str) -> None:
        self._options.add(name)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def attribute(layer: nn.Module, name: str) -> Any:
            if id(layer) in self._paths and is_setting(layer, name):
                self._note_setting(layer, name)
            return object.__getattribute__(layer, name)

        def call(frame: types.FrameType) -> None:
            if self._is_the_hosts(module := str(frame.f_globals.get("__name__"))):
                self.modules.add(module)

        with mock.patch.object(nn.Module, "__getattribute__", attribute), on_each_call(call):
            yield

    def _note_setting(self, layer: nn.Module, name: str) -> None:
        tables = layer._modules, layer._parameters, layer._buffers
        if any(name in table for table in tables) or hasattr(getattr(type(layer), name, None), "__get__"):
            return
        self.settings.add(key := key_of(self._paths[id(layer)], name))
        if key in self._foreign:
            raise NotCovered(Code.UNKNOWN_OBJECT(key))


class _Table(Table):
    """The call's options or, with `name`, a table among them."""

    def __init__(self, reads: Reads, entries: Options, name: str = "") -> None:
        super().__init__(dict.items(entries))
        self._reads, self._name = reads, name

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._note(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(key)
        stand_in = _Table(self._reads, default, key) if type(default) is dict and not self._name else default
        return super().get(key, stand_in)

    def pop(self, key: Any, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._note(key)
        return super().setdefault(key, default)

    def copy(self) -> "_Table":
        return _Table(self._reads, self, self._name)

    __copy__ = copy

    def __bool__(self) -> bool:
        """Tell whether a table has entries. The call's own is never empty in a host."""
        return not self._name or len(self) > 0

    def _note(self, key: Any) -> None:
        if self._name:
            self._reads.note_option(self._name + (BY_KEY if type(key) is str else WHOLE))
        if type(key) is str:
            self._reads.note_option(key)

    def _note_all(self, method: str, *args: Any) -> Any:
        self._reads.note_option(self._name + WHOLE)
        return getattr(dict, method)(self, *args)


for _method in ("__iter__", "__len__", "__or__", "__ror__", "keys", "values", "items"):
    setattr(_Table, _method, functools.partialmethod(_Table._note_all, _method))
