"""Calling and copying the host's layers."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from ..store.manifest import METHOD_KEYWORD


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Attend with (batch, tokens, width). Narrower keys have fewer heads. A `mask` is (batch or 1, keys)."""
    group = int(q.shape[-1] // k.shape[-1])
    q, k, v = (x.unflatten(-1, (count, -1)) for x, count in ((q, heads), (k, heads // group), (v, heads // group)))
    k, v = (x.repeat_interleave(group, 2) if group > 1 else x for x in (k, v))
    q, k, v, mask = (
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        mask if mask is None else mask[:, None, None],
    )
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def own_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the host's forward, or the one of `other_methods` that a keyword names, whatever is set on the instance."""
    name = kwargs.pop(METHOD_KEYWORD, None)
    return (other_methods(block)[name] if name else type(block).forward)(block, *args, **kwargs)


def other_methods(block: nn.Module) -> dict[str, Callable[..., Any]]:
    """Return the public methods that a block's class has beyond those of every layer."""
    return _methods_of(cast(type, type(block)))


@functools.cache
def _methods_of(kind: type) -> dict[str, Callable[..., Any]]:
    names = (name for name in dir(kind) if not (name.startswith("_") or hasattr(nn.Module, name)))
    return {name: x for name in names if inspect.isfunction(x := inspect.getattr_static(kind, name))}


def stand_in(block: nn.Module, **changes: Any) -> nn.Module:
    """Return a shallow copy of `block` with some layers or settings changed. It shares all weights."""
    duplicate = copy.copy(block)
    duplicate._modules = dict(block._modules)
    for name, value in changes.items():
        setattr(duplicate, name, value)
    return duplicate


def lies_under(path: str, layers: Sequence[str]) -> bool:
    return any(path == layer or path.startswith(f"{layer}.") for layer in layers)


def defining_modules(blocks: Iterable[nn.Module], packages: Sequence[str]) -> set[str]:
    """Return the names of those modules of some packages that define the blocks' layers."""
    names = {type(layer).__module__ for block in blocks for layer in block.modules()}
    return {name for name in names if lies_under(name, packages)}
