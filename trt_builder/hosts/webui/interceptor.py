"""Where the calls of WebUI's or Forge's network are caught.

That is outside whatever extensions do to its hooks and its forward, so they never save ours as the original. WebUI's
own `SdUnet` would send the weights to the CPU.
"""

import functools
import types
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.reasons import Code, Reason
from ...cuda.torch_api import CALL_OVERRIDE
from ...runtime.attachment import ModuleAttachment
from ...runtime.factory import accelerator_for, bind_network
from ...runtime.selection import EngineSelector
from ...runtime.unet.call import UNetCall
from ...weights.lease import Lender

Calls = Callable[[dict[str, Any], Callable[[], Tensor]], UNetCall | Reason]
"""From a call's arguments by name, and the call as it was made, to the library's call or why there is none."""


class ForwardInterceptor(ModuleAttachment):
    def __init__(self, network: Any, selector: EngineSelector, calls: Any, lender: Lender | None = None) -> None:
        self.accelerator = accelerator_for(bind_network(network, selector.target, lender), selector)
        self._calls: Calls = calls
        self._image = ExitStack()
        super().__init__(network)

    @classmethod
    def begin(cls, network: Any, selector: EngineSelector, calls: Any) -> "ForwardInterceptor":
        """Return the network's interceptor, at the start of an image."""
        interceptor = cls.of(network)
        if interceptor and interceptor.accelerator.selector.target.architecture.id != selector.target.architecture.id:
            interceptor.release()
            interceptor = None
        interceptor = interceptor or cls(network, selector, calls)
        interceptor.accelerator.selector, interceptor._calls = selector, calls
        interceptor._image.enter_context(interceptor.accelerator.image())
        return interceptor

    def open(self) -> bool:
        """Route calls through the accelerator until `close`. Returns False if the network has been compiled."""
        if vars(self.network).get(CALL_OVERRIDE) is None:
            vars(self.network)[CALL_OVERRIDE] = self._call
        return vars(self.network)[CALL_OVERRIDE] == self._call

    def close(self) -> None:
        if vars(self.network).get(CALL_OVERRIDE) == self._call:
            del vars(self.network)[CALL_OVERRIDE]

    def settle(self) -> None:
        """Wait for the last result, and raise if it is not finite. Calls after this are each checked at once."""
        self.close()
        self._image.close()

    def _call(self, *args: Any, **kwargs: Any) -> Tensor:
        original = functools.partial(self.network._call_impl, *args, **kwargs)
        names = ("x", "timesteps", "context", "y", "control", "transformer_options")
        call = self._calls(dict(zip(names, args, strict=False)) | kwargs, original)
        if isinstance(call, Reason):
            return self.accelerator.in_pytorch(original, call)
        return self.accelerator.run(replace(call, patch=call.patch or self._patch()))

    def _patch(self) -> Reason | None:
        network = self.network
        if network._forward_hooks or network._forward_pre_hooks:
            return Code.HOOK("the UNet, as under token merging,")
        if network.forward != types.MethodType(type(network).forward, network):
            return Code.FUNCTION_REPLACED("an extension, such as ControlNet,", "UNet forward")
        return None
