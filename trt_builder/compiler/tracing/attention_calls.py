"""What a block asks of the host's attention, and whether one of our tactics can compute that."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...core.reasons import Code, Reason
from ...cuda.channels_last import dense
from ...cuda.symbolic import example_of
from ...graph.options import OPTIONS

PREFERRED = "preferred_attention"
# Tactics honour these. They are exact, so whether low precision is allowed means nothing to them.
_KNOWN = {"q", "k", "v", "heads", "skip_reshape", "skip_output_reshape", "low_precision_attention", OPTIONS, PREFERRED}
_DEFAULTS = {"enable_gqa": False, "scale": None}


class AttentionCall:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        signature = inspect.signature(function)
        self._defaults = _DEFAULTS | {name: each.default for name, each in signature.parameters.items()}
        self.given = signature.bind(*args, **kwargs).arguments
        self.given |= self.given.pop("kwargs", {})
        self.heads = int(self.given["heads"])
        self.is_split, self.splits_result = (bool(self.given.get(x)) for x in ("skip_reshape", "skip_output_reshape"))

    def laid_out(self, x: Tensor) -> Tensor:
        """Return queries, keys or values with the heads after the tokens in memory, as fast kernels want them."""
        return dense(x.transpose(1, 2)).transpose(1, 2) if self.is_split else dense(x.flatten(2))

    def result_shape(self, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        batch, tokens, heads = q.shape[0], q.shape[2 if self.is_split else 1], self.heads
        width = v.shape[-1] if self.is_split else v.shape[-1] * q.shape[-1] // k.shape[-1] // heads
        return [batch, heads, tokens, width] if self.splits_result else [batch, tokens, heads * width]

    def obstacle(self, *operands: Tensor) -> Reason | None:
        """Return why only the host's function can compute it, if that is so."""
        others = (x for x, value in self.given.items() if x not in _KNOWN and value is not self._defaults.get(x, self))
        if unknown := next(others, None):
            return Code.ATTENTION_ARGUMENT(unknown)
        axes = ((x.shape[0], x.shape[-1], x.shape[1] if self.is_split else 0) for x in operands)
        alike = {(*map(example_of, each), x.dtype) for each, x in zip(axes, operands, strict=True)}
        if len(alike) > 1 or len(set(map(id, operands))) < len(operands):
            return Code.ATTENTION_OPERANDS()
        return Code.DIRECT_ATTENTION() if self.given.get(OPTIONS) is None else None
