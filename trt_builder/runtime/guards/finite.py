"""Checking that each result is finite, one call late where waiting for it would stall the card."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.errors import NotFinite
from ...cuda.graphs import Later
from ..report import Report

_REMEDY = "If the image is black, the checkpoint overflows at this precision: load it in bfloat16 or float32."

log = logging.getLogger(__name__)

SetAside = Callable[[str], str]
"""Takes the engine that gave a result out of use. From the cause to the whole message."""


class FiniteCheck:
    def __init__(self) -> None:
        self._unread: tuple[list[Later], SetAside | None] | None = None

    def add(self, outputs: Sequence[Tensor], set_aside: SetAside | None, report: Report) -> None:
        """Queue the check of one call's results, and read the last call's. Without `set_aside`, PyTorch gave them."""
        totals = [Later(each.detach().sum(dtype=torch.float32)) for each in outputs if each.is_floating_point()]
        self.read(report)
        self._unread = totals, set_aside

    def read(self, report: Report) -> None:
        unread, self._unread = self._unread, None
        if unread is None or all(math.isfinite(total.value()) for total in unread[0]):
            return
        if unread[1]:
            reason = unread[1]("It gave values that are not finite.")
            raise NotFinite(f"{reason} These weights run in PyTorch from now on. {_REMEDY}")
        message = f"PyTorch gave values that are not finite. {_REMEDY}"
        if message not in report.notes:
            log.warning("TRT Builder: %s", message)
        report.note(message)
