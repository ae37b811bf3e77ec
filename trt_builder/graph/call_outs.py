"""Call-outs: the Python that a block's graph calls between its parts, and hooks that stand in for it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..core.overrides import with_entries
from ..core.reasons import Reason
from ..core.records import optional
from ..cuda.torch_api import CALL_OVERRIDE
from .signature import as_tuples, named, tensor_types

LAYER = "layer"
"""A layer that other code has replaced, or that cannot be traced. Its name is its path."""
WRAPPER = "wrapper"
"""Code around a linear layer's own forward. It is given the layer's input, and the product from a plan."""
METHOD = "method"
"""A function that other code has set on a layer, named "path.name"."""
OBJECT = "object"
"""A callable among the block's arguments, named by its number."""
FUNCTION, OPERATOR = "function", "operator"
"""An attention, and an operator of the host's, each named "module:name"."""
Hook = Callable[..., Any]
"""(target, what would have been called, *its arguments) to its result."""
InnerForward = Callable[[nn.Module], tuple[dict[str, Any], str] | None]
"""From a layer to the table and key under which its wrapper keeps the layer's own forward."""


@dataclass(frozen=True)
class CallOut:
    target: str
    """A kind and a name."""
    arguments: Any
    result: Any
    """The signatures of what it is given, and of what it gives."""
    heads: int = 0
    """The number of heads, for an attention that any tactic can compute."""
    split_result: bool = False
    """Whether the attention gives each head an axis of its own."""
    masked: bool = optional(False)
    """Whether its fourth tensor is a mask of its keys."""
    precise: bool = optional(False)
    """Whether the block asks that it not run in 8 bits."""
    preferred: str = optional("")
    """The path of the layer through which the model's file may choose another attention."""
    cause: tuple[str, ...] = optional(())
    """Why no plan or tactic can take its place, as `Reason.stored`. A patch has none."""

    def __post_init__(self) -> None:
        for name in ("arguments", "result"):
            object.__setattr__(self, name, as_tuples(getattr(self, name)))

    @functools.cached_property
    def takes_split_heads(self) -> bool:
        """Whether an attention's inputs give each head an axis of its own."""
        return next(tensor_types(self.arguments))[0] == 4

    @functools.cached_property
    def reason(self) -> Reason | None:
        return Reason.load(self.cause)


def function_of(block: nn.Module, target: str, inner_forward: InnerForward | None = None) -> Callable[..., Any]:
    """Return what a target of any kind but `OBJECT` stands for now."""
    kind, _, name = target.partition(" ")
    if kind == METHOD:
        return getattr(block.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], None)  # type: ignore[return-value]
    if kind == WRAPPER:
        return functools.partial(_wrap_product, block.get_submodule(name), inner_forward)
    return block.get_submodule(name) if kind == LAYER else named(name)


@contextmanager
def hooked(block: nn.Module, targets: Iterable[str], hook: Hook, inner: InnerForward | None = None) -> Iterator[None]:
    """Route the block's calls of `targets` through `hook`. Objects come with the arguments, so callers swap those."""
    with ExitStack() as stack:
        for target in (each for each in targets if not each.startswith(OBJECT)):
            (kind, _, name), original = target.partition(" "), function_of(block, target, inner)
            if kind in (LAYER, WRAPPER):
                table, key = vars(layer := block.get_submodule(name)), CALL_OVERRIDE
                original = original if kind == WRAPPER else table.get(key) or layer._call_impl
            elif kind == METHOD:
                table, key = vars(block.get_submodule(name.rpartition(".")[0])), name.rpartition(".")[2]
            else:
                owner, key = name.rsplit("." if "." in name.partition(":")[2] else ":", 1)
                table = vars(named(owner))
            call = functools.partial(hook, target, original)
            call = functools.partial(_with_product, call, layer) if kind == WRAPPER else call
            stack.enter_context(with_entries(table, {key: call}))
        yield


def _with_product(call: Callable[..., Any], layer: nn.Module, x: Tensor) -> Any:
    return call(x, type(layer).forward(layer, x))


def _wrap_product(layer: nn.Module, inner_forward: Any, x: Tensor, product: Tensor) -> Any:
    """Run what wraps a layer. When that asks the layer for the product of `x`, it gets the one that is ready."""
    (table, key), ready = inner_forward(layer), [product]

    def forward(given: Tensor) -> Tensor:
        return ready.pop() if ready and given is x else type(layer).forward(layer, given)

    with with_entries(table, {key: forward}):
        return layer._call_impl(x)
