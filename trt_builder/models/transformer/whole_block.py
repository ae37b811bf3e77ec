"""Any block as one part: the host's own forward, for arguments of one outline."""

import functools
import json
from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.tree_spec import filled, put_together, taken_apart
from ..parts import Part, Run, Tensors, own_forward

PREFIX = "block "
OPTIONS = "transformer_options"


def forward(run: Run, block: nn.Module, *args: Any, **kwargs: Any) -> Tensors:
    drawn, tensors = taken_apart(without_options(args, kwargs))
    if not tensors:
        raise NotCovered("they are called without a tensor")
    return run.part(part(name_for(drawn)), block, *tensors)


def name_for(drawn: Any) -> str:
    return PREFIX + json.dumps(drawn, separators=(",", ":"))


def without_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Whoever runs a block on plans has made sure that it reads none of its options."""
    return [
        [{} if isinstance(arg, dict) else arg for arg in args],
        kwargs | {OPTIONS: {}} if OPTIONS in kwargs else kwargs,
    ]


def options_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    given = [*args, kwargs.get(OPTIONS)]
    return {key: value for options in given if isinstance(options, dict) for key, value in options.items()}


@functools.lru_cache(256)
def part(name: str) -> Part:
    """The name holds the outline, so any process can make the part from it."""
    drawn = json.loads(name.removeprefix(PREFIX))
    dtypes: list[Any] = []
    filled(drawn, lambda described: dtypes.append(described[1]))  # type: ignore[arg-type, return-value]

    def function(block: nn.Module, *inputs: Tensor) -> Tensors:
        args, kwargs = put_together(drawn, [tensor.clone() for tensor in inputs])  # Blocks write into their inputs.
        return tuple(taken_apart(own_forward(block, *args, **kwargs))[1])

    return Part(name, function, ("",), batched=0, dtypes=tuple(dtypes), any_shape=False)
