"""The attentions and comfy-kitchen's operators of ComfyUI and of Forge Neo, as the tracer needs them."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.errors import NotCovered
from ..core.overrides import with_entries
from ..core.reasons import Code
from ..cuda.symbolic import writes_in_place
from ..store.vocabulary import is_attention_name

_KITCHEN, _EAGER = "comfy_kitchen", "comfy_kitchen.backends.eager"
_ROTATIONS = {"apply_rope1": False, "apply_rope_split_half1": True}
# In plain PyTorch these would be far slower, or take far more memory.
_KEPT_WHOLE = re.compile(r"attn|attention|^na\dd|quantize|scaled_mm|gemv|int8")


@contextmanager
def intercepting(
    package: str, attention: Callable[..., Any], attend: Callable[..., Any], call_out: Callable[..., Any], mark: Any
) -> Iterator[None]:
    """See `Host.intercepting`. Each model imports `attention` under a name of its own, which a pack may replace."""
    with ExitStack() as stack, _PlainOperators(call_out):
        stack.enter_context(_marking_rotations(mark))
        for module in [name for name in sys.modules if name.startswith(f"{package}.")]:
            names = vars(sys.modules[module])
            found = (name for name, value in names.items() if value is attention and is_attention_name(name))
            ours = {name: functools.partial(attend, f"{module}:{name}", attention) for name in found}
            stack.enter_context(with_entries(names, ours))
        yield


@contextmanager
def _marking_rotations(mark: Callable[..., Tensor]) -> Iterator[None]:
    """Mark the two functions of comfy-kitchen's in which the plain forms of all its rotary embeddings end."""

    def marked(function: Any, split: bool, x: Tensor, table: Tensor) -> Tensor:
        return mark(function(x, table), x, table, split)

    with ExitStack() as stack:
        for names in (vars(sys.modules[name]) for name in (_EAGER, f"{_EAGER}.rope") if name in sys.modules):
            ours = {
                name: functools.partial(marked, names[name], _ROTATIONS[name]) for name in _ROTATIONS & names.keys()
            }
            stack.enter_context(with_entries(names, ours))
        yield


class _PlainOperators(TorchFunctionMode):
    """Runs comfy-kitchen's operators in their plain PyTorch form, which fuses with what surrounds it."""

    def __init__(self, call_out: Callable[..., Any]) -> None:
        super().__init__()
        self._call_out = call_out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (getattr(func, "__module__", None) or "").endswith(f"ops.{_KITCHEN}"):
            return func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if writes_in_place(func) or not _KEPT_WHOLE.search(name):
            try:
                return self._plainly(name, *args, **(kwargs or {}))
            except Exception:  # It has no plain form, or one that needs values.
                if writes_in_place(func):
                    raise NotCovered(Code.UNKNOWN_OPERATOR(name)) from None
        return self._call_out(f"torch.ops:{_KITCHEN}.{name}", func, *args, **(kwargs or {}))

    @staticmethod
    def _plainly(name: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(importlib.import_module(_EAGER), name.removesuffix("_"))(*args, **kwargs)
        if not name.endswith("_"):
            return result
        for target, value in zip(args, [result] if isinstance(result, Tensor) else result, strict=False):
            target.copy_(value)
        return None
