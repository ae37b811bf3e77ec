"""diffusers as a host. It has no queue, so threads take turns here."""

import importlib
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...core.host import Host
from ...core.overrides import with_entries
from ...cuda.timing import now
from ...models.replica import StoredLinear
from ...weights.formats import DIFFUSERS_GGUF, torchao
from . import attention

# Nothing says when a script has finished, so it counts as busy for this long after each call.
_BUSY_SECONDS = 2.0

_GGUF = "diffusers.quantizers.gguf.utils"

_busy_until: dict[torch.device, float] = {}
_locks: dict[torch.device, Any] = {}

# The attention processors and hooks in the rest of diffusers keep state, so they count as patches.
HOST = Host(
    ("diffusers.models", "diffusers.utils", StoredLinear.__module__, attention.__name__),
    busy=lambda: time.monotonic() < max(_busy_until.values(), default=0),
    builder="accelerate()",
    layer_packages=(_GGUF,),
    rounds_inputs=torchao.rounds_inputs,
    attention=lambda options: attention.chosen.get(),
    intercepting=attention.intercepting,
    called_as={f"{attention.__name__}:attention": "torch.nn.functional:scaled_dot_product_attention"},
    names_replacements=True,
    is_attention=lambda function: function is attention.attention,
)


def adopt_gguf() -> None:
    DIFFUSERS_GGUF.code = importlib.import_module(_GGUF)


@contextmanager
def idle(device: torch.device) -> Iterator[None]:
    """Meanwhile, the thread whose turn it is leaves the device to the tuner."""
    now(device)
    with with_entries(_busy_until, {device: 0.0}):  # type: ignore[arg-type, dict-item]
        yield


@contextmanager
def turn_on(device: torch.device) -> Iterator[None]:
    """Take this thread's turn on a device."""
    with _locks.setdefault(device, threading.RLock()):
        outermost, _busy_until[device] = _busy_until.get(device) != math.inf, math.inf
        try:
            yield
        finally:
            if outermost:
                _busy_until[device] = time.monotonic() + _BUSY_SECONDS
