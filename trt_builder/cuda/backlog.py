"""How far Python has run ahead of the card."""

from collections import deque

import torch

_BLOCKS = 6


class Backlog:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ends: deque[torch.cuda.Event] = deque(maxlen=_BLOCKS)

    def add_block(self) -> None:
        """Its kernels have been launched."""
        if self._device.type == "cuda":
            self._ends.append(torch.cuda.current_stream(self._device).record_event())

    def is_long(self) -> bool:
        """The card has several blocks still to compute, so it will not wait for slower Python in the next."""
        return len(self._ends) == _BLOCKS and not self._ends[0].query()
