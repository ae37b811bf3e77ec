"""Our own operators, which a plan calls by name."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("trt_builder", "FRAGMENT")


def define(schema: str, function: Callable[..., Any] | None, like: Callable[..., Any]) -> None:
    """Register an operator. `like` gives its result's shape. With no `function`, it can only be compiled."""
    name = schema.partition("(")[0]
    if not hasattr(torch.ops.trt_builder, name):  # A host may hold two copies of the pack.
        _LIBRARY.define(schema)
        for key, each in (("Meta", like), ("CPU", function), ("CUDA", function))[: 3 if function else 1]:
            _LIBRARY.impl(name, each, key)
