"""Checking that each result is finite, one call late where waiting for it would stall the card."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.errors import NotFinite
from ...core.reasons import Code, Reason
from ...cuda.graphs import Later
from ..report import Report

log = logging.getLogger(__name__)

SetAside = Callable[[Reason], Reason]
"""Takes the engine that gave a result out of use, and returns the reason with that engine's name."""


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
            raise NotFinite(Code.OVERFLOW(Code.FROM_NOW_ON(unread[1](Code.NOT_FINITE()))))
        if (remark := Code.OVERFLOW(Code.PYTORCH_NOT_FINITE())) not in report.remarks:
            log.warning("TRT Builder: %s", remark.sentence)
        report.remark(remark)
