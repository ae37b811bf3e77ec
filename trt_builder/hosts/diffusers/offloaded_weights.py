"""Leases under group offloading by layer. Plans call no layer, and so no hook, so the weights come from RAM."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ...weights.lease import Lease, tables_of
from ...weights.moving import MovingWeights
from ...weights.streaming import StreamedLease, StreamedWeights
from .hooks import group_of


class OffloadedWeights(MovingWeights, StreamedWeights):
    def lease(self, layers: Sequence[nn.Module]) -> Lease:
        return _OffloadedLease(self, [layer for layer in layers if tables_of([layer])])

    def patched(self, layer: nn.Module) -> dict[str, Tensor]:
        return {}


class _OffloadedLease(StreamedLease):
    def held(self, unchanged: Hashable = None) -> AbstractContextManager[None]:  # type: ignore[override]
        """Hold the weights, once any transfer has ended that the host's last layer has started on its own stream."""
        for stream in {getattr(group_of(layer), "stream", None) for layer in self._plain} - {None}:
            torch.cuda.current_stream(self._lender.device).wait_stream(stream)  # type: ignore[arg-type]
        return super().held(unchanged)
