"""Whether a traced block runs as a CUDA graph, and as which.

A block's own graph reads its weights where they lie. Capturing one for each block would cost a new prompt a third of
its image. So one shared graph serves all blocks of a kind: each copies its weights in, as it does its inputs.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ...core.lru import keep_recent
from ...cuda.backlog import Backlog
from ...cuda.card_times import CardTimes
from ...cuda.timing import copy_ms

OWN, SHARED = "own", "shared"
# All of a block's Python, with its guards and its lease, over that which launches its kernels.
_PYTHON_OVER_LAUNCH = 1.6
_MAX_FORMS = 256
_REPLAYS_TO_A_CAPTURE = 32
"""Where Python never has time to spare, so many shared replays earn one block its own graph, which takes less of it."""


class BlockCost(NamedTuple):
    launch_ms: float
    card_ms: float

    @property
    def spare_ms(self) -> float:
        """How long the card waits for Python, for each block that runs without a graph."""
        return _PYTHON_OVER_LAUNCH * self.launch_ms - self.card_ms


class Replays:
    """Serves one network."""

    def __init__(self, device: torch.device) -> None:
        self.backlog, self.times, self._device = Backlog(device), CardTimes(device), device
        self._shared_replays = 0
        self.last_new_shapes = 0
        """The latest image in which a short block had shapes that no earlier one had."""
        self._first_images: dict[Hashable, int] = {}

    def forget_shapes(self) -> None:
        self._first_images.clear()

    def choose(
        self, form: Hashable, image: int, cost: BlockCost, has_own: bool | None, weight_bytes: int
    ) -> str | None:
        """Return the graph for a short block, if any. `has_own` is None where its weights do not stay in place."""
        recurs = keep_recent(self._first_images, form, self._first_images.get(form, image), _MAX_FORMS) != image
        self.last_new_shapes = self.last_new_shapes if recurs else image
        to_capture = OWN if recurs and has_own is False else None
        if self.backlog.is_long():  # Python has time to spare: for a capture, or to spare the card a replay's copies.
            return to_capture
        if has_own:
            return OWN
        if copy_ms(weight_bytes, self._device) > cost.spare_ms:
            return to_capture
        self._shared_replays += bool(to_capture)
        return OWN if to_capture and not self._shared_replays % _REPLAYS_TO_A_CAPTURE else SHARED
