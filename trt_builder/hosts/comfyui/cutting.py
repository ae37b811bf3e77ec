"""ComfyUI's attentions and compiled operators, as the tracer needs them."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.transformer.taps import with_entries

_KITCHEN = "comfy_kitchen."


@contextmanager
def cutting(attend: Callable[..., Any]) -> Iterator[None]:
    """See `Host.cutting`. Each model imports the attention under a name of its own, which a pack may replace."""
    from comfy.ldm.modules.attention import attention_pytorch

    with ExitStack() as stack, _PlainOperators():
        for module in [name for name in sys.modules if name.startswith("comfy.")]:
            names = vars(sys.modules[module])
            found = (name for name, value in names.items() if value is attention_pytorch)
            ours = {name: functools.partial(attend, f"{module}:{name}", attention_pytorch) for name in found}
            stack.enter_context(with_entries(names, ours))
        yield


class _PlainOperators(TorchFunctionMode):
    """comfy-kitchen has each of its operators in plain PyTorch too, which fuses with what surrounds it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (getattr(func, "__module__", None) or "").endswith("ops.comfy_kitchen"):
            return func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        plain = getattr(importlib.import_module(f"{_KITCHEN}backends.eager"), name.removesuffix("_"))
        result = plain(*args, **(kwargs or {}))
        if not name.endswith("_"):
            return result
        for target, value in zip(args, [result] if isinstance(result, Tensor) else result, strict=False):
            target.copy_(value)
        return None
