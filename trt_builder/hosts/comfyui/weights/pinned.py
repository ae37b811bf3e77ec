"""ComfyUI's pinned RAM: the copies that it holds of weights, and room in its budget for merged ones."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from ....weights.kept import KeptCopy
from ....weights.prefetcher import transfer_stream
from ..private_api import PINNED_RAM, missing

KEPT = "_trt_builder_kept"
"""The attribute of a paged layer that has its `PagedCopy`."""
_EVICTED_FIRST = "weights-loaded"
_LEAST_FREE = 4 << 30


class PagedCopy(KeptCopy):
    """Under dynamic VRAM. To the host it is one more layer of the model, whose memory it may take back."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._pin_state = layer._pin_state
        self._pins: dict[str, dict[str, Any]] = {_EVICTED_FIRST: {"balancer_priority": -math.inf}}  # It takes none's.

    @property
    def memory(self) -> Tensor | None:
        return pin_of(self)

    def reserve(self, size: int) -> None:
        from comfy import pinned_memory

        if _has_room(size):
            pinned_memory.pin_memory(self, subset=_EVICTED_FIRST, size=size)
        if entry := self._pins[_EVICTED_FIRST].get("balancer_entry"):
            entry[-1] = None  # Else a layer could be given this memory while a transfer still reads it.


class ClassicCopy(KeptCopy):
    """Without dynamic VRAM. Its memory goes when it does."""

    memory: Tensor | None = None

    def reserve(self, size: int) -> None:
        from comfy import model_management

        if _has_room(size) and model_management.pin_memory(memory := torch.empty(size, dtype=torch.uint8)):
            self.memory = memory
            weakref.finalize(self, model_management.unpin_memory, memory).atexit = False


def pin_of(layer: Any) -> Tensor | None:
    """Return the bytes that the host holds for a layer."""
    return next((x["pin"] for x in vars(layer).get("_pins", {}).values() if x.get("registered") and "pin" in x), None)


def announce_transfers(device: torch.device) -> None:
    """Have the host wait for our transfers too, before it gives one layer's pinned memory to another."""
    from comfy import model_management

    if device.type == "cuda" and not missing(PINNED_RAM):
        model_management.STREAMS[KEPT, device] = [transfer_stream(device)]


def _has_room(size: int) -> bool:
    """Tell whether so much can be pinned with nothing else giving way."""
    from comfy import memory_management, model_management

    if missing(PINNED_RAM) or model_management.TOTAL_PINNED_MEMORY + size > model_management.MAX_PINNED_MEMORY:
        return False
    free = model_management.get_free_memory(torch.device("cpu"))  # Later releases know a container's limit.
    return free - size > max(memory_management.RAM_CACHE_HEADROOM, _LEAST_FREE)
