"""Any block as one part: the host's own forward, for arguments of one tree spec."""

import functools
import json
from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.tree_spec import flatten, from_tree_spec, unflatten
from ..parts import Part, Run, Tensors, own_forward

PREFIX = "block "
OPTIONS = "transformer_options"


def forward(run: Run, block: nn.Module, *args: Any, **kwargs: Any) -> Tensors:
    tree, tensors = flatten(with_options(args, kwargs, {}))
    if not tensors:
        raise NotCovered("they are called without a tensor")
    return run.part(part(name_for(tree)), block, *tensors)


def name_for(tree: Any) -> str:
    return PREFIX + json.dumps(tree, separators=(",", ":"))


def with_options(args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> list[Any]:
    """The arguments with other options. Whoever runs a block on plans has made sure that it reads none of its own."""
    return [
        [dict(options) if isinstance(arg, dict) else arg for arg in args],
        kwargs | {OPTIONS: dict(options)} if OPTIONS in kwargs else kwargs,
    ]


def options_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    given = [*args, kwargs.get(OPTIONS)]
    return {key: value for options in given if isinstance(options, dict) for key, value in options.items()}


@functools.lru_cache(256)
def part(name: str) -> Part:
    """The name holds the tree spec, so any process can make the part from it."""
    tree = json.loads(name.removeprefix(PREFIX))
    dtypes: list[Any] = []
    from_tree_spec(tree, lambda described: dtypes.append(described[1]))  # type: ignore[arg-type, return-value]

    def function(block: nn.Module, *inputs: Tensor) -> Tensors:
        args, kwargs = unflatten(tree, [tensor.clone() for tensor in inputs])  # Blocks write into their inputs.
        return tuple(flatten(own_forward(block, *args, **kwargs))[1])

    return Part(name, function, ("",), batched=0, dtypes=tuple(dtypes), any_shape=False)
