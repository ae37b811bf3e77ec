"""Our forward on one network of a pipeline. It lies inside the hook of CPU offload, and outside all else."""

import math
import threading
import time
import types
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...core.errors import TRTBuilderError
from ...core.host import Architecture, Host
from ...core.records import dtype_name
from ...models.transformer.replica import StoredLinear
from ...runtime.accelerator import Accelerator
from ...runtime.attachment import ModuleAttachment
from ...runtime.choice import Chooser, Preferences
from ...runtime.guards.fingerprint import Fingerprint, weights_of
from ...service.orders import Target
from ...store import Store
from ..config import DTYPES

# Nothing says when a script has finished, so it counts as busy for this long after each call.
_BUSY_SECONDS = 2.0

_busy_until: dict[torch.device, float] = {}
_locks: dict[torch.device, Any] = {}

# The attention processors and hooks in the rest of diffusers keep state, so they count as patches.
HOST = Host(
    ("diffusers.models", "diffusers.utils", StoredLinear.__module__),
    busy=lambda: time.monotonic() < max(_busy_until.values(), default=0),
    builder="accelerate()",
)


@contextmanager
def turn_on(device: torch.device) -> Iterator[None]:
    """Threads take turns on each device."""
    with _locks.setdefault(device, threading.RLock()):
        outermost, _busy_until[device] = _busy_until.get(device) != math.inf, math.inf
        try:
            yield
        finally:
            if outermost:
                _busy_until[device] = time.monotonic() + _BUSY_SECONDS


def compute_device(network: Any) -> torch.device:
    """Under CPU offload, that is not where the weights lie."""
    hooks = (getattr(vars(layer).get("_hf_hook"), "execution_device", None) for layer in (network, network.conv_in))
    device = torch.device(next((each for each in hooks if each is not None), network.conv_in.weight.device))
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def require_own_forward(network: Any) -> None:
    inner = vars(network).get(_slot(network))
    if inner not in (None, *(types.MethodType(code, network) for code in (_forward, type(network).forward))):
        raise TRTBuilderError(
            f"Something else has replaced the forward of this {type(network).__name__}. Call accelerate() before it."
        )


class ForwardInterceptor(ModuleAttachment):
    """Subclasses turn the arguments of one kind of network into calls."""

    def __init__(self, network: Any, architecture: Architecture, store: Store, preferences: Preferences) -> None:
        if earlier := ForwardInterceptor.of(network):
            earlier.leave()
        self._architecture, self._store, self._preferences = architecture, store, preferences
        self._accelerators: dict[tuple[torch.device, str], Accelerator] = {}
        self._fingerprint: Fingerprint | None = None
        self.in_pipeline = False
        """The pipeline says where images begin."""
        self.alone: Hashable = None
        """One value for each image, in which nothing but diffusers' own code runs."""
        super().__init__(network)
        self.accelerator = self._accelerator_for(compute_device(network), architecture.dtype)
        vars(network)[_slot(network)] = types.MethodType(_forward, network)

    def leave(self) -> None:
        super().leave()
        state, ours = vars(self.network), types.MethodType(_forward, self.network)
        if state.get("_old_forward") == ours:
            state["_old_forward"] = types.MethodType(type(self.network).forward, self.network)
        elif state.get("forward") == ours:
            del state["forward"]

    def next_image(self) -> None:
        self._fingerprint = None
        self.accelerator.next_image()

    def follow(self, device: torch.device) -> None:
        """Keep up with `.to()`. SDXL's pipelines change their VAE's dtype twice for each image."""
        dtype = dtype_name(self.network.conv_in.weight.dtype)
        if dtype in DTYPES and (wanted := self._accelerator_for(device, dtype)) is not self.accelerator:
            self.release(plans_too=False)
            self.accelerator = wanted
            self.next_image()

    def weights(self) -> Hashable:
        """As they were when the image began."""
        if self._fingerprint is None and self.network.conv_in.weight.device == self.accelerator.network.device:
            first, *others = weights_of(self.network)
            alike = (each for each in others if each.dtype == first.dtype and each.device == first.device)
            self._fingerprint = Fingerprint.of([first, *alike])
        return self._fingerprint

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.network).forward(self.network, *args, **kwargs)

    def _accelerator_for(self, device: torch.device, dtype: str) -> Accelerator:
        if (device, dtype) not in self._accelerators:
            chooser = Chooser(
                Target(replace(self._architecture, dtype=dtype), HOST, device, self._store), self._preferences
            )
            self._accelerators[device, dtype] = Accelerator.of(self.network, chooser)
        return self._accelerators[device, dtype]


def _slot(network: Any) -> str:
    """The hook of CPU offload keeps the forward that it wraps under another name."""
    return "_old_forward" if "_hf_hook" in vars(network) and "_old_forward" in vars(network) else "forward"


def _forward(network: Any, *args: Any, **kwargs: Any) -> Any:
    if (interceptor := ForwardInterceptor.of(network)) is None:
        return type(network).forward(network, *args, **kwargs)
    device = next((each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)), None)
    with turn_on(device or interceptor.accelerator.network.device):
        interceptor.follow(device or interceptor.accelerator.network.device)
        return interceptor.forward(*args, **kwargs)
