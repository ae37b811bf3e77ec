"""A block's settings: the attributes of its layers that are no weights, as text that another process can compare."""

import enum
import inspect
import json
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from .replica import is_linear

Settings = dict[str, str]
"""By "path.name": a plain value as JSON, or the name of any other in angle brackets."""
ABSENT = ""

_DATA = int, float, str, type(None), tuple, list, dict
# What PyTorch and the hosts note on layers.
_BOOKKEEPING = re.compile(r"^__|comfy|forge_|manual_cast$|_function$|^(seed_key|dtype|device|forward|weight|bias)$")
_PYTORCHS = frozenset(dir(nn.Module()))


def is_setting(layer: nn.Module, name: str) -> bool:
    """Tell whether a layer could have a setting of this name. A linear layer's are part of its block's kind."""
    if name in _PYTORCHS or is_linear(layer) or _BOOKKEEPING.search(name):
        return False
    return bool(layer._modules) or not name.startswith("_")  # Hosts keep private notes on layers with weights.


def settings_of(block: nn.Module) -> Settings:
    return {
        key_of(path, name): _as_text(value)
        for path, layer in block.named_modules()
        for name, value in vars(layer).items()
        if is_setting(layer, name)
    }


def members_of(block: nn.Module) -> dict[int, str]:
    """Return the paths of a block's layers, and of the objects among their settings, by id."""
    layers = dict(block.named_modules())
    states = ((path, own, *item) for path, own in layers.items() for item in vars(own).items())
    held = {key_of(path, name): value for path, own, name, value in states if is_setting(own, name)}
    objects = {key: each for key, each in held.items() if not isinstance(each, _DATA)}
    return {id(each): path for path, each in (objects | layers).items()}


def key_of(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def agree(read: Iterable[tuple[str, ...]], settings: Settings) -> bool:
    """Tell whether a block has the values that a trace has read."""
    return all(settings.get(key, ABSENT) == value for key, value in read)


def give_settings(block: nn.Module, wanted: Settings) -> set[str]:
    """Give a block these settings, and no others. Returns the keys of those that are no plain values, and differ."""
    own, layers, foreign = settings_of(block), dict(block.named_modules()), set()
    for key in own.keys() | wanted.keys():
        (path, _, name), text = key.rpartition("."), wanted.get(key, ABSENT)
        if own.get(key, ABSENT) == text or path not in layers or not is_setting(layers[path], name):
            continue
        state = vars(layers[path])
        if text == ABSENT:
            del state[name]
        elif text.startswith("<"):
            foreign.add(key)
        else:
            value = json.loads(text)
            state[name] = tuple(value) if type(value) is list and type(state.get(name)) is tuple else value
    return foreign


def _as_text(value: Any) -> str:
    if _is_plain(value):
        return json.dumps(value)
    if isinstance(value, enum.Enum):
        return f"<{type(value).__qualname__}.{value.name}>"
    named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return f"<{getattr(named, '__qualname__', '')}>"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None) or (type(value) is dict and not value)
