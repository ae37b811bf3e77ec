"""Noticing that a function has been replaced which the host's code calls, and which plans would therefore miss."""

import functools
import itertools
import operator
import sys
import sysconfig
import types
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from ...core.host import Host
from ...core.reasons import Code, Reason
from ...models.layers import lies_under
from .patches import foreign_origin, unbound

T = TypeVar("T")
Binding = tuple[Any, str]
"""A module or a class, and a name in it."""

ATTENTION = "<attention>"
"""In place of a layer's path: the host's attention function."""
OURS = (__name__.rsplit(".", 3)[0],)
_TORCH = "torch.nn", "torch.utils"
_LIBRARIES = *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<"
_MAX_GUARDS = 4


@contextmanager
def on_each_call(hook: Callable[[types.FrameType], None]) -> Iterator[None]:
    """Meanwhile, `hook` gets the frame of each Python function that this thread enters."""
    before = sys.gettrace()
    sys.settrace(lambda frame, event, argument: hook(frame))
    try:
        yield
    finally:
        sys.settrace(before)


def unrecorded(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function that runs at every call in any case, so that it may do what it likes."""
    return function(*args, **kwargs)


def as_attention(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call the host's attention, so that a replacement within it costs just that."""
    return function(*args, **kwargs)


_PLACES = {unrecorded.__code__: None, as_attention.__code__: ATTENTION}


class CodeGuard:
    """The functions that the host's code has named while a check ran it. That check holds for as long as they stay."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: set[Binding] = set()
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._foreign: list[tuple[Any, str, types.CodeType]] = []
        """Known by their code, since some packs put a new closure in for each step."""
        self.replaced: dict[type, dict[str, Reason]] = {}
        """By class of block, and by the path of the innermost layer that called another pack's function: which."""

    def holds(self) -> bool:
        now = map(getattr, self._owners, self._names, itertools.repeat(None))
        same_code = (_code_of(getattr(owner, name, None)) is code for owner, name, code in self._foreign)
        return all(map(operator.is_, now, self._values)) and all(same_code)

    def record(self, work: Callable[[], T], root: nn.Module) -> T:
        """Run the host's code of `root`, and note what it calls."""
        host, paths = self._host, {id(layer): path for path, layer in root.named_modules()}
        is_followed = functools.cache(
            functools.partial(lies_under, layers=host.packages + host.layer_packages + _TORCH)
        )
        is_ours = functools.cache(functools.partial(lies_under, layers=OURS))
        casts = functools.cache(functools.partial(lies_under, layers=host.casts))
        places: dict[int, str | None] = {id(sys._getframe()): ""}
        callers: dict[types.CodeType, set[str]] = {}
        followed: dict[types.CodeType, dict[str, Any]] = {}

        def call(frame: types.FrameType) -> None:
            if (place := places.get(id(frame.f_back))) is not None:
                code, module = frame.f_code, str(frame.f_globals.get("__name__"))
                if is_ours(module):
                    place = _PLACES.get(code, place)
                else:
                    callers.setdefault(code, set()).add(place)
                    if not is_followed(module) or casts(f"{module}.{code.co_name}"):
                        place = None
                    elif followed.setdefault(code, frame.f_globals) and code.co_name == "_call_impl":
                        place = paths.get(id(frame.f_locals["self"]), place)
            places[id(frame)] = place

        with on_each_call(call):
            result = work()
        for owner, name in self._bindings(followed, callers, root):
            self._watch(owner, name, callers, type(root))
        return result

    def _bindings(
        self, followed: dict[types.CodeType, dict[str, Any]], ran: Container[Any], root: nn.Module
    ) -> set[Binding]:
        """Return each place where the functions that ran may have found another."""
        found: set[Binding] = set()
        classes, packages = {Tensor, *map(type, root.modules())}, (*self._host.packages, "torch")
        for code, names in followed.items():
            pending, seen = [sys.modules.get(names["__name__"])], set()
            for module in pending:
                for name in vars(module).keys() & code.co_names if module else ():
                    value = vars(module)[name]
                    if isinstance(value, types.ModuleType) and lies_under(value.__name__, packages):
                        found.add((module, name))
                        pending += [value] * (value not in seen and not lies_under(value.__name__, self._host.casts))
                        seen.add(value)
                    elif callable(value):
                        found.add((module, name))
                        classes |= {value} if isinstance(value, type) else set()
        used = {name for code in followed for name in code.co_names if not name.startswith("__")}
        methods = ((kind, name, getattr(kind, name, None)) for kind in classes for name in used)
        called = (each for each in methods if _code_of(each[2]) in ran or (each[0] is Tensor and callable(each[2])))
        return found | {(kind, name) for kind, name, method in called if getattr(kind, name) is method}

    def _watch(self, owner: Any, name: str, callers: dict[types.CodeType, set[str]], block: type) -> None:
        host, value = self._host, getattr(owner, name)
        code = _code_of(value)
        is_a_packs = code is not None and not code.co_filename.startswith(_LIBRARIES)
        origin = is_a_packs and foreign_origin(value, host.packages + host.layer_packages + OURS)
        if (owner, name) not in self._known:
            self._known.add((owner, name))
            if origin:
                self._foreign.append((owner, name, code))
            else:
                self._owners.append(owner)
                self._names.append(name)
                self._values.append(value)
        if origin and host.names_replacements and not name.startswith(host.attention_names):
            for place in callers.get(code, ()):
                self.replaced.setdefault(block, {}).setdefault(place, Code.FUNCTION_REPLACED(origin, name))


class CodeGuards:
    """One for each state of the host's functions that has been met, since a pack may switch at each step."""

    def __init__(self, host: Host) -> None:
        self._host, self._guards = host, [CodeGuard(host)]

    @property
    def current(self) -> CodeGuard:
        """The guard that held at the last look."""
        return self._guards[0]

    def look(self) -> CodeGuard:
        if not self.current.holds():
            found = next((guard for guard in self._guards[1:] if guard.holds()), None) or CodeGuard(self._host)
            self._guards = [found, *(guard for guard in self._guards if guard is not found)][:_MAX_GUARDS]
        return self.current


def _code_of(function: Any) -> Any:
    function = unbound(function)
    inner = function if isinstance(function, types.FunctionType) or not callable(function) else type(function).__call__
    return inner.__code__ if isinstance(inner, types.FunctionType) else None
