"""How far Python has run ahead of the card."""

from collections import deque
from typing import Any

import torch

# It has to outlast the host's Python between two steps.
LONG_MS = 20.0
_MAX_BLOCKS = 64


class Backlog:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: deque[tuple[Any, float]] = deque(maxlen=_MAX_BLOCKS)

    def add_block(self, card_ms: float) -> None:
        """Note a block whose kernels have been launched, and will take the card about so long."""
        if self._device.type == "cuda":
            self._blocks.append((torch.cuda.current_stream(self._device).record_event(), card_ms))

    def is_long(self) -> bool:
        """Tell whether the card has so much still to compute that it will not wait for the next block's Python."""
        queued_behind = 0.0
        for end, card_ms in reversed(self._blocks):
            if queued_behind >= LONG_MS:
                return not end.query()
            queued_behind += card_ms
        return False
