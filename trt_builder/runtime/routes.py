"""The checked ways from a call to its result, for one state of the weights."""

import functools
import logging
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor, nn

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
    unknown: int
    """How many blocks are of kinds that the engine was not built for."""


class Routes:
    """Everything here holds addresses of weights or was checked with them, so it all goes when the binding does."""

    def __init__(self, binding: Binding, family: Family, host: Host) -> None:
        self.binding, self._family, self._host = binding, family, host
        self.refused: dict[tuple[float, Hashable], str] = {}
        """Why an engine, known by when it was written, is not to be used with some weights."""
        self._routes: dict[Hashable, _Route] = {}
        self._checked: set[Hashable] = set()
        self._unequal: set[Hashable] = set()
        """The keys of calls that looked like CFG batches, and whose halves differed."""
        self._fp8_copies: dict[nn.Module, Tensor] = {}

    def obstacle(self, manifest: Manifest, engine: Engine, call: Call) -> str | None:
        binding = self.binding
        if binding.patch:
            return f"The network is patched: {binding.patch}."
        if not binding.kinds:
            return "The host has none of the network's blocks ready on the card."
        if engine.kinds.isdisjoint(binding.kinds.values()):
            return f"The settings of every block differ from those that {manifest.name} was built for."
        return self.refused.get((manifest.written, call.weights))

    def run(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> Tensor:
        """Raises EngineError if the first call of a shape, or with new weights, is not accurate."""
        key = manifest.name, manifest.written, call.key, call.guided
        expected = None
        if (key, call.weights) not in self._checked:
            # PyTorch goes first, so that its memory is free again before a graph takes its own.
            with own_stream(call.device):
                expected = call.in_pytorch()
        output = None
        while output is None:
            route = self._routes.pop(key, None) or self._open(manifest, engine, call, report)
            route.last_image = report
            output = route.replay(call) if route.replay else run_directly(route.dispatch, call)
            if output is None:
                self._unequal.add(call.key)
            elif len(self._routes) < MAX_ROUTES:
                self._routes[key] = route
        if expected is not None:
            truth = functools.partial(accuracy.in_float32, call.forward, call.inputs)
            verdict = accuracy.check_call(output, expected, truth, accuracy.limit_for(manifest.spec.precision))
            if not verdict.passed:
                raise EngineError(f"With these weights it gave {verdict}.")
            self._checked.add((key, call.weights))
        report.add(manifest, route.dispatch.tally, route.replay is not None)
        if self.binding.left_out:
            report.note(f"{self.binding.left_out} blocks ran in PyTorch: the host moves their weights at each use.")
        if route.unknown:
            report.note(f"{route.unknown} blocks ran in PyTorch: their settings differ from those of the engine.")
        return output

    def free(self) -> None:
        self._routes.clear()
        self._fp8_copies.clear()

    def _open(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> _Route:
        oldest = next(iter(self._routes), None)
        # An image with more shapes than routes would otherwise capture anew at every call.
        if len(self._routes) >= MAX_ROUTES and self._routes[oldest].last_image is not report:
            del self._routes[oldest]
        kinds = {block: kind for block, kind in self.binding.kinds.items() if kind in engine.kinds}
        # Engines from before the last layers had plans lack that kind, which is no news to the user.
        unknown = sum(block not in kinds for block in self.binding.kinds if self._family.block(block))
        dispatch, replay = Dispatch(engine, self._family, kinds, self._host, self._fp8_copies), None
        if self.binding.capturable and len(self._routes) < MAX_ROUTES:
            try:
                replay = Replay(dispatch, call, not unknown and self._shares_halves(manifest, call))
            except RuntimeError as error:
                log.debug("Capture failed", exc_info=True)
                report.note(f"The call runs without a CUDA graph ({summary(error)}).")
        return _Route(dispatch, replay, report, unknown)

    def _shares_halves(self, manifest: Manifest, call: Call) -> bool:
        possible = call.guided and manifest.shares_halves and manifest.spec.is_exact(call.shape)
        return possible and call.key not in self._unequal and not call.halves_differ()
