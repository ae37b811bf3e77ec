"""Code that saves memory by going through a tensor in slices is traced as taking it whole, so its sizes stay open.

Such code steps by `max(1, budget // size)`, or divides by a budget that its file names.
Plans save memory by their own chunks.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...core.overrides import with_entries
from ...cuda.symbolic import expression_of
from ...models.layers import defining_modules

_ALL = sys.maxsize // 2


@contextmanager
def in_one_slice(block: nn.Module, packages: tuple[str, ...], budgets: tuple[str, ...]) -> Iterator[None]:
    """Meanwhile, the host's files that define a block's layers have our `max` and `range`, and ample budgets."""
    with ExitStack() as stack:
        for name in defining_modules([block], packages) & sys.modules.keys():
            names = vars(sys.modules[name])
            if names.keys().isdisjoint(("max", "range")):
                ample = dict.fromkeys(names.keys() & budgets, _ALL)
                stack.enter_context(with_entries(names, {"max": _max, "range": _range, **ample}))
        yield


def _max(*args: Any, **kwargs: Any) -> Any:
    match [expression_of(each) if isinstance(each, int | torch.SymInt) else None for each in args]:
        case [1, ["FloorDiv", int(), _]] | [["FloorDiv", int(), _], 1]:
            return _ALL
    return max(*args, **kwargs)


def _range(*args: Any) -> Any:
    return args[:1] if len(args) == 3 and args[2] is _ALL else range(*args)
