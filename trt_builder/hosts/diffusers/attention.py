"""diffusers' attention: where a trace is cut, and which backend the user has chosen for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...core.errors import NotCovered
from ...core.overrides import with_entries
from ...core.reasons import Code

_NATIVE = "native"
_DEFAULTS = {"dropout_p": 0.0, "is_causal": False, "enable_gqa": False}


@dataclass(frozen=True)
class Backend:
    """One of diffusers' own, other than PyTorch's."""

    name: str
    is_sparse = is_int8 = False

    def method(self, options: Any, given: Any) -> None:
        return None

    def __call__(self, block: Any, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(*(each.unflatten(-1, (heads, -1)) for each in (q, k, v))).flatten(2)

    def attend(self, *args: Any, **kwargs: Any) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        return dispatch_attention_fn(*args, backend=self.name, **kwargs)


chosen: ContextVar[Backend | None] = ContextVar("chosen", default=None)
"""For the call that is running."""


def backend_of(layers: list[Any]) -> Backend | None:
    """Return the attention backend that is set on some layers with processors."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    processors = [layer.processor for layer in layers if hasattr(layer.processor, "_attention_backend")]
    names = {each._attention_backend or _AttentionBackendRegistry.get_active_backend()[0] for each in processors}
    if len(names) > 1 or any(getattr(each, "_parallel_config", None) for each in processors):
        raise NotCovered(Code.MIXED_ATTENTION())
    return next((Backend(name) for name in names if name != _NATIVE), None)


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, attn_mask: Any = None, **kwargs: Any) -> Tensor:
    """Attend in place of PyTorch's function in a trace, with ComfyUI's names and layout."""
    settings = {name: kwargs[name] for name in kwargs.keys() & {"dropout_p", "is_causal", "scale", "enable_gqa"}}
    if (backend := chosen.get()) is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, **settings).transpose(1, 2).flatten(2)
    return backend.attend(*(each.transpose(1, 2) for each in (q, k, v)), attn_mask, **settings).flatten(2)


@contextmanager
def intercepting(attend: Callable[..., Any], call_out: Callable[..., Any], mark: Any) -> Iterator[None]:
    """See `Host.intercepting`. Every model ends in PyTorch's function, by itself or through the native backend."""
    from diffusers.models.attention_dispatch import attention_backend

    def cut(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **rest: Any) -> Tensor:
        given = {name: each for name, each in rest.items() if each != _DEFAULTS.get(name)} | {"attn_mask": attn_mask}
        given |= {"skip_reshape": True, "transformer_options": {}}
        result = attend(f"{__name__}:attention", attention, query, key, value, heads := query.shape[1], **given)
        # Kernels put the heads after the tokens, and so does the next layer. Plans would copy any other order twice.
        return result.unflatten(2, (heads, -1)).transpose(1, 2)

    with attention_backend(_NATIVE), with_entries(vars(F), {"scaled_dot_product_attention": cut}):
        yield
