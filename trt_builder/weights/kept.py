"""Keeping the weights of layers that travel in pinned RAM, with their LoRAs merged, where that is measured to pay."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

from torch import Tensor

from .layout import packed_like, packed_size
from .prefetcher import WeightPrefetcher

_PAYBACK_USES = 100
"""Some ten images. The memory also serves the next LoRA."""


class KeptCopy(ABC):
    """One layer's place in RAM."""

    def __init__(self) -> None:
        self.merges = 0
        self._held: tuple[Hashable, Tensor | None, dict[str, Tensor]] = None, None, {}

    @property
    @abstractmethod
    def memory(self) -> Tensor | None:
        """Its bytes, for as long as the host leaves it those."""

    @abstractmethod
    def reserve(self, size: int) -> None:
        """Take memory, if the host's budget has room for it."""

    def weights(self, version: Hashable) -> dict[str, Tensor]:
        """Return what was written under this version of the LoRAs, if that is still there."""
        written_as, memory, own = self._held
        return own if own and written_as == version and memory is self.memory else {}

    def write(self, version: Hashable, own: Mapping[str, Tensor], memory: Tensor) -> None:
        self._held = None, None, {}
        copies = dict(zip(own, packed_like(list(own.values()), memory), strict=True))
        for name, copy in copies.items():
            copy.copy_(own[name], non_blocking=True)
        self._held = version, memory, copies


class Keeper:
    """Weighs the measured time of a merge against that of pinning memory."""

    def __init__(self, prefetcher: WeightPrefetcher) -> None:
        self._prefetcher, self._pinning_seconds, self._pinned_bytes = prefetcher, 0.0, 0

    def offer(self, copy: KeptCopy, version: Hashable, own: Mapping[str, Tensor], seconds: float) -> None:
        """Perhaps keep a layer's weights, which lie on the card, and whose merge has just taken so long."""
        size, copy.merges = packed_size(list(own.values())), copy.merges + 1
        # The first merge also reads the file. After a refusal, the host is asked half as often.
        if copy.memory is None and copy.merges > 1 and copy.merges.bit_count() == 1 and self._pays(size, seconds):
            started = time.perf_counter()
            copy.reserve(size)
            self._pinning_seconds += time.perf_counter() - started
            self._pinned_bytes += size
        if (memory := copy.memory) is not None and len(memory) >= size:
            copy.write(version, own, memory)
            self._prefetcher.fall_in_line()

    def _pays(self, size: int, seconds: float) -> bool:
        return _PAYBACK_USES * seconds * self._pinned_bytes >= size * self._pinning_seconds
