"""ComfyUI's attentions, as the tracer needs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .. import kitchen


def intercepting(attend: Callable[..., Any], call_out: Callable[..., Any], mark: Any) -> AbstractContextManager[None]:
    """See `Host.intercepting`."""
    from comfy.ldm.modules.attention import attention_pytorch

    return kitchen.intercepting("comfy", attention_pytorch, attend, call_out, mark)
