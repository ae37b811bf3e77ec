"""The checked ways from a call to its result, for one state of the weights."""

import functools
import logging
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from .. import accuracy
from ..errors import EngineError, summary
from ..families.family import Family
from ..host import Host
from ..store import Manifest
from .binding import Binding
from .call import Call
from .dispatch import Dispatch
from .engine import Engine
from .graphs import own_stream
from .replay import Replay, run_directly
from .report import Report

MAX_ROUTES = 6

log = logging.getLogger(__name__)


@dataclass
class _Route:
    dispatch: Dispatch
    replay: Replay | None
    last_image: Report


class Routes:
    """Everything here holds addresses of weights or was checked with them, so it all goes when the binding does."""

    def __init__(self, binding: Binding, family: Family, host: Host) -> None:
        self.binding, self._family, self._host = binding, family, host
        self.refused: dict[tuple[float, Hashable], str] = {}
        """Why an engine, known by when it was written, is not to be used with some weights."""
        self._routes: dict[Hashable, _Route] = {}
        self._checked: set[Hashable] = set()

    def obstacle(self, manifest: Manifest, engine: Engine, call: Call) -> str | None:
        binding = self.binding
        if binding.patch:
            return f"The network is patched: {binding.patch}."
        if not binding.kinds:
            return "The host has none of the network's blocks ready on the card."
        if not engine.kinds.issuperset(binding.kinds.values()):
            changed = next(binding.paths[block] for block, kind in binding.kinds.items() if kind not in engine.kinds)
            return f"The settings of {changed} differ from those that {manifest.name} was built for."
        return self.refused.get((manifest.written, call.weights))

    def run(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> Tensor:
        """Raises EngineError if the first call of a shape, or with new weights, is not accurate."""
        key = manifest.name, manifest.written, call.key
        expected = None
        if (key, call.weights) not in self._checked:
            # PyTorch goes first, so that its memory is free again before a graph takes its own.
            with own_stream(call.device):
                expected = call.in_pytorch()
        route = self._routes.pop(key, None) or self._open(engine, call, report)
        route.last_image = report
        if len(self._routes) < MAX_ROUTES:
            self._routes[key] = route
        output = route.replay(call) if route.replay else run_directly(route.dispatch, call)
        if expected is not None:
            truth = functools.partial(accuracy.in_float32, call.forward, call.inputs)
            verdict = accuracy.check_call(output, expected, truth, accuracy.LIMIT)
            if not verdict.passed:
                raise EngineError(f"With these weights it gave {verdict}.")
            self._checked.add((key, call.weights))
        report.add(manifest, route.dispatch.tally, route.replay is not None)
        if self.binding.left_out:
            report.note(f"{self.binding.left_out} blocks ran in PyTorch: the host moves their weights at each use.")
        return output

    def free(self) -> None:
        self._routes.clear()

    def _open(self, engine: Engine, call: Call, report: Report) -> _Route:
        oldest = next(iter(self._routes), None)
        # An image with more shapes than routes would otherwise capture anew at every call.
        if len(self._routes) >= MAX_ROUTES and self._routes[oldest].last_image is not report:
            del self._routes[oldest]
        dispatch, replay = Dispatch(engine, self._family, self.binding.kinds, self._host), None
        if self.binding.capturable and len(self._routes) < MAX_ROUTES:
            try:
                replay = Replay(dispatch, call)
            except RuntimeError as error:
                log.debug("Capture failed", exc_info=True)
                report.note(f"The call runs without a CUDA graph ({summary(error)}).")
        return _Route(dispatch, replay, report)
