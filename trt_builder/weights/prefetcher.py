"""Bringing a block's weights from RAM to the card, while that still computes the block before."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .layout import packed_like, packed_size

transfer_stream = functools.cache(torch.cuda.Stream)


class WeightPrefetcher:
    """Blocks take turns in two slots. Python runs ahead of the card, so a transfer starts as its slot is vacated."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: dict[int, tuple[Tensor, dict[Hashable, list[Tensor]]]] = {}
        """Each with its views, by their dtypes and shapes."""
        self._free_slot = 0
        self._vacated: list[Any] = []
        """The events after which the card no longer reads the free slot, and perhaps the other."""

    def bring(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return copies on the card, for the work that is queued before the next such call."""
        if not weights:
            return []
        copies, self._free_slot = self._room(weights), 1 - self._free_slot
        if self._device.type != "cuda":
            return list(map(Tensor.copy_, copies, weights))
        stream, caller = transfer_stream(self._device), torch.cuda.current_stream(self._device)
        now = caller.record_event()
        vacated, other, *_ = *self._vacated, now, now
        stream.wait_event(vacated)
        self._vacated = [other]
        try:
            with torch.cuda.stream(stream):
                return [copy.copy_(weight, non_blocking=True) for copy, weight in zip(copies, weights, strict=True)]
        finally:
            caller.wait_stream(stream)

    def fall_in_line(self) -> None:
        """Have the next transfer wait for all that is queued, which may write what it reads."""
        self._vacated = []

    def finish(self, keep_slots: bool = False) -> None:
        """End a call of the network. The next one finds each block's weights at the same addresses."""
        if not keep_slots:
            self._slots.clear()
        self._free_slot, is_in_use = 0, self._slots and self._device.type == "cuda"
        self._vacated = [torch.cuda.current_stream(self._device).record_event()] * 2 if is_in_use else []

    def _room(self, weights: Sequence[Tensor]) -> list[Tensor]:
        layout, at = tuple((weight.dtype, weight.shape) for weight in weights), self._free_slot
        if at not in self._slots or layout not in self._slots[at][1]:
            with torch.inference_mode(False):
                if at not in self._slots or len(self._slots[at][0]) < packed_size(weights):
                    self._slots.pop(at, None)
                    self._slots[at] = torch.empty(packed_size(weights), dtype=torch.uint8, device=self._device), {}
                    self.fall_in_line()
                self._slots[at][1][layout] = packed_like(weights, self._slots[at][0])
        return self._slots[at][1][layout]
