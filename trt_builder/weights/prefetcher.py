"""Bringing each block's weights to the card as they are stored. The next block's travel while this one computes."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .layout import ALIGNMENT

_Ahead = dict[Hashable, tuple[Tensor, Tensor]]
_stream = functools.cache(torch.cuda.Stream)


class WeightPrefetcher:
    """Blocks take turns in two slots, so each finds its weights at the same addresses in every call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: dict[int, Tensor] = {}
        self._free_slot = 0
        self._ahead: _Ahead = {}
        """Each weight that is on its way, and its copy."""
        self._arrival: Any = None

    def take(self, weights: list[Tensor]) -> list[Tensor]:
        """Return tensors on the card, for the work that is queued before the next `take`."""
        if all(weight.device == self._device for weight in weights):
            return weights
        self.announce(weights)
        ahead, self._free_slot = self._arrived(), 1 - self._free_slot
        return [ahead.get(_key(weight), (weight, weight))[1] for weight in weights]

    def announce(self, weights: list[Tensor]) -> None:
        """Call this before the present block's work is queued, or the copies would wait for it."""
        absent = [weight for weight in weights if weight.device != self._device]
        if all(_key(weight) in self._ahead for weight in absent):
            return
        self._arrived()
        self._ahead = {_key(weight): (weight, copy) for weight, copy in zip(absent, self._room(absent), strict=True)}
        stream = _stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for weight, copy in self._ahead.values():
                copy.copy_(weight, non_blocking=True)
        self._arrival = stream.record_event()

    def finish(self, keep_slots: bool = False) -> None:
        """End a call of the network."""
        self._arrived()
        self._free_slot = 0
        if not keep_slots:
            self._slots.clear()

    def _arrived(self) -> _Ahead:
        """Wait for a slot's copies, also those that nobody takes, since their slot may be freed."""
        if self._arrival is not None:
            torch.cuda.current_stream(self._device).wait_event(self._arrival)
        ahead, self._ahead, self._arrival = self._ahead, {}, None
        return ahead

    def _room(self, weights: list[Tensor]) -> list[Tensor]:
        *starts, size = itertools.accumulate((w.nbytes + -w.nbytes % ALIGNMENT for w in weights), initial=0)
        if self._free_slot not in self._slots or len(self._slots[self._free_slot]) < size:
            self._slots.pop(self._free_slot, None)
            with torch.inference_mode(False):
                self._slots[self._free_slot] = torch.empty(size, dtype=torch.uint8, device=self._device)
        slot = self._slots[self._free_slot]
        return [slot[at : at + w.nbytes].view(w.dtype).view(w.shape) for at, w in zip(starts, weights, strict=True)]


def _key(weight: Tensor) -> Hashable:
    """Return what identifies a tensor. A packed weight is given as a new view each time."""
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
