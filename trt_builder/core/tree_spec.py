"""The arguments of a call as JSON, so that another process can make the like of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .errors import NotCovered
from .reasons import Code
from .records import dtype_name

Axis = int | str
"""A length, or the name of one: "batch", "tokens", "frames", "height" or "width"."""


def tensor(*axes: Axis, dtype: str | None = None) -> dict[str, Any]:
    """Describe a tensor. Without `dtype`, it has the one that the model computes in."""
    return {"tensor": [list(axes), dtype]}


def length(name: str) -> dict[str, Any]:
    """Return a number that follows one of the named axes."""
    return {"length": name}


def tree_spec(value: Any, of_tensor: Callable[[Tensor], Any]) -> Any:
    """Describe a value as JSON. `of_tensor` is called for each tensor in turn."""
    if isinstance(value, Tensor):
        return {"tensor": of_tensor(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [tree_spec(item, of_tensor) for item in value]
    if type(value) in (tuple, torch.Size):
        return {"tuple": tree_spec(list(value), of_tensor)}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": {name: tree_spec(value[name], of_tensor) for name in sorted(value)}}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    raise NotCovered(Code.UNKNOWN_OBJECT(type(value).__name__))


def from_tree_spec(tree: Any, make_tensor: Callable[[Any], Tensor], lengths: dict[str, int] | None = None) -> Any:
    """Undo `tree_spec`, and meets the tensors in the same order."""
    if isinstance(tree, list):
        return [from_tree_spec(item, make_tensor, lengths) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return make_tensor(content)
    if kind == "tuple":
        return tuple(from_tree_spec(content, make_tensor, lengths))
    if kind == "dict":
        return {name: from_tree_spec(content[name], make_tensor, lengths) for name in sorted(content)}
    return (lengths or {})[content] if kind == "length" else getattr(torch, content)


def is_record(value: Any) -> bool:
    """Tell whether a value is a dataclass's instance. diffusers' outputs, which are dicts too, count as dicts."""
    return dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and not isinstance(value, dict)


def record(kind: type, attributes: dict[str, Any]) -> Any:
    """Make an instance without its `__init__`, which has run on these values before."""
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict | list | tuple):
        return [tensor for item in (tree.values() if isinstance(tree, dict) else tree) for tensor in tensors_in(item)]
    return tensors_in(vars(tree)) if is_record(tree) else []
