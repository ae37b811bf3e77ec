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
_MASKS, _LOW_PRECISION = ("mask", "attn_mask"), "low_precision_attention"
# Tactics honour these.
_KNOWN = {"q", "k", "v", "heads", "skip_reshape", "skip_output_reshape", "enable_gqa", *_MASKS, _LOW_PRECISION}
_KNOWN |= {OPTIONS, PREFERRED}
_DEFAULTS = {"scale": None}


class AttentionCall:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        signature = inspect.signature(function)
        self._defaults = _DEFAULTS | {name: each.default for name, each in signature.parameters.items()}
        self.given = signature.bind(*args, **kwargs).arguments
        self.given |= self.given.pop("kwargs", {})
        self.heads = int(self.given["heads"])
        self.is_split, self.splits_result = (bool(self.given.get(x)) for x in ("skip_reshape", "skip_output_reshape"))
        self.mask = next((self.given[name] for name in _MASKS if self.given.get(name) is not None), None)
        self.is_precise = self.given.get(_LOW_PRECISION) is False

    def laid_out(self, x: Tensor) -> Tensor:
        """Return queries, keys or values with the heads after the tokens in memory, as fast kernels want them."""
        return dense(x.transpose(1, 2)).transpose(1, 2) if self.is_split else dense(x.flatten(2))

    def result_shape(self, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        batch, tokens, heads = q.shape[0], q.shape[2 if self.is_split else 1], self.heads
        width = v.shape[-1] if self.is_split else v.shape[-1] * q.shape[-1] // k.shape[-1] // heads
        return [batch, heads, tokens, width] if self.splits_result else [batch, tokens, heads * width]

    def obstacle(self, *operands: Tensor, has_options: bool) -> Reason | None:
        """Return why only the host's function can compute it, if that is so. `has_options` tells of the block."""
        others = (x for x, value in self.given.items() if x not in _KNOWN and value is not self._defaults.get(x, self))
        if unknown := next(others, None):
            return Code.ATTENTION_ARGUMENT(unknown)
        if self.mask is not None and not self._masks_keys(operands[1]):
            return Code.ATTENTION_ARGUMENT("mask")
        (q, k, v), axis = (list(map(example_of, x.shape)) for x in operands), 1 if self.is_split else 2
        group = q[axis] // k[axis] if self.given.get("enable_gqa") else 1
        alike = k == v and q[0] == k[0] and q[axis] == group * k[axis] and q[3:] == k[3:]
        if not alike or len({x.dtype for x in operands}) > 1 or len(set(map(id, operands))) < len(operands):
            return Code.ATTENTION_OPERANDS()
        return Code.DIRECT_ATTENTION() if has_options and self.given.get(OPTIONS) is None else None

    def _masks_keys(self, k: Tensor) -> bool:
        """Tell whether the mask is the same for all heads and queries. Hosts differ on what fewer axes mean."""
        if not isinstance(self.mask, Tensor) or self.mask.ndim < 2:
            return False
        *leading, keys = self.mask.shape
        has_a_batch = self.mask.ndim == 4 or (self.mask.ndim == 3 and "attn_mask" not in self.given)
        is_shared = all(type(size) is int and size == 1 for size in leading[has_a_batch:])
        return is_shared and bool(keys == k.shape[1 + self.is_split])
