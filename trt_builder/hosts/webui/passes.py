"""One run of a sampler: the first pass of an image, or its hires fix. A refiner may take over in the middle."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...core.errors import NotFinite, TRTBuilderError
from ...core.policy import STOP
from ...core.reasons import Code
from ...runtime.report import Report
from ...runtime.selection import EngineSelector, Preferences
from . import running
from .interceptor import ForwardInterceptor

INFO_KEY, HIRES_INFO_KEY = "TensorRT", "Hires TensorRT"


class Pass:
    """One pass of sampling. It is kept until the next, so between steps it holds neither the model nor images."""

    def __init__(self, processing: Any, preferences: Preferences) -> None:
        self._info, self._comments = processing.extra_generation_params, processing.comments
        self._key = HIRES_INFO_KEY if getattr(processing, "is_hr_pass", False) else INFO_KEY
        self._preferences = preferences
        self._reports: list[Report] = []
        self._network: Callable[[], Any] = lambda: None

    def before_step(self, model: Any) -> None:
        if (network := running.adapter().network(model)) is not self._network():
            self._settle()
            self._network = weakref.ref(network)
            self._reports.append(self._begin(model))
        if (interceptor := self._interceptor) and not interceptor.open():
            self._reports[-1].remark(Code.COMPILED())

    def after_step(self, is_last: bool) -> None:
        """Close a step. Some samplers take more than they announce, and the user may interrupt any."""
        if interceptor := self._interceptor:
            interceptor.close()
        if is_last:
            self._settle()
            self._announce()
        self._info[self._key] = "; ".join(map(_brief, self._reports))

    def end(self) -> None:
        self._settle()
        self._announce()

    @property
    def _interceptor(self) -> ForwardInterceptor | None:
        interceptor = None if (network := self._network()) is None else ForwardInterceptor.of(network)
        return interceptor if interceptor and interceptor.accelerator.report is self._reports[-1] else None

    def _begin(self, model: Any) -> Report:
        try:
            target = running.target(model)
        except TRTBuilderError as error:
            if self._preferences.when_no_engine_fits == STOP:
                raise
            return Report(remarks=[Code.UNSUPPORTED_MODEL(error)])
        return running.adapter().begin(model, EngineSelector(target, self._preferences)).accelerator.report

    def _settle(self) -> None:
        try:
            if interceptor := self._interceptor:
                interceptor.settle()
        except NotFinite as error:
            self._reports[-1].remark(error.reason)

    def _announce(self) -> None:
        """Say under the image, and in the console, whatever did not go the fastest way."""
        for report in self._reports:
            text = " ".join(["TensorRT:", *(f"PyTorch ran. {reason}" for reason in report.pytorch), *report.notes])
            if (report.pytorch or report.notes) and text not in self._comments:
                self._comments[text] = 1
                print(text)


def _brief(report: Report) -> str:
    """Say what ran, in names and counts alone. Images get shared, and a reason or a note may hold a path."""
    calls = report.engines + Counter(PyTorch=report.pytorch.total())
    return " ".join(f"{name} ({count} calls)" for name, count in calls.items()) or "PyTorch"
