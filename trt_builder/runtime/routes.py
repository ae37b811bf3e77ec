"""The checked ways from a call to its result, for one state of the weights."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..core.errors import is_out_of_memory, summary
from ..core.host import Host
from ..core.lru import keep_recent
from ..cuda.graphs import own_stream
from ..models import accuracy
from ..models.family import Family
from ..store import Manifest
from .binding import OFFLOADED, Binding
from .call import Call, tensors_in
from .dispatch import Dispatch
from .engine import Engine
from .guards.fingerprint import Fingerprint
from .pieces import Pieces
from .replay import Replay, run_directly
from .report import Report

MAX_ROUTES = 6
MAX_ENGINES_IN_PIECES = 2
MAX_LASTING_CHECKS = 256

log = logging.getLogger(__name__)


@dataclass
class _Route:
    dispatch: Dispatch
    replay: Replay | None
    last_image: Report


class Routes:
    """Everything here holds addresses of weights or was checked with them, so it all goes when the binding does."""

    def __init__(self, binding: Binding, family: Family, host: Host, lasting: dict[Hashable, None]) -> None:
        """`lasting` holds the checks that were passed with weights that are known by their values."""
        self.binding, self._family, self._host = binding, family, host
        self.refused: dict[tuple[float, Hashable], str] = {}
        """Why an engine, known by when it was written, is not to be used with some weights."""
        self._routes: dict[Hashable, _Route] = {}
        self._pieces: dict[Hashable, Pieces] = {}
        self._checked: set[Hashable] = set()
        self._lasting, self._blocks = lasting, hash(tuple(binding.kinds.values()))
        self._unknown: dict[frozenset[str], int] = {}
        self._unequal: set[Hashable] = set()
        """The keys of calls that looked like CFG batches, and whose halves differed."""
        self._fp8_copies: dict[nn.Module, Tensor] = {}

    @property
    def holds_memory(self) -> bool:
        return bool(self._routes or self._pieces)

    def obstacle(self, manifest: Manifest, engine: Engine, call: Call) -> str | None:
        binding = self.binding
        if not binding.kinds:
            return f"No block can run on plans: {next(iter(binding.left_out), 'the network has none')}."
        if engine.kinds.isdisjoint(binding.kinds.values()):
            return f"The settings of every block differ from those that {manifest.name} was built for."
        if not call.worth_a_graph and not binding.capturable:
            return f"The network is not as it was loaded: {binding.patch or OFFLOADED}."
        return self.refused.get((manifest.written, call.weights))

    def run(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> Any:
        """Raises EngineError if the first call of a shape, or with new weights, is not accurate."""
        key = manifest.name, manifest.written, call.key, call.guided
        expected, check = None, (key, call.weights, self._blocks)
        if check not in self._checked and check not in self._lasting:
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
            _check(call, output, expected, accuracy.limit_for(manifest.spec.precision))
            self._checked.add(check)
            if isinstance(call.weights, Fingerprint):
                keep_recent(self._lasting, check, None, MAX_LASTING_CHECKS)
        report.add(manifest, route.dispatch.tally, route.replay is not None)
        self._note_blocks_in_pytorch(engine, report)
        return output

    def run_in_pieces(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> tuple[Any, bool]:
        """The result, and whether the memory sufficed. Only the host's own errors are raised."""
        key, limit = (manifest.name, manifest.written), accuracy.limit_for(manifest.spec.precision)
        pieces = self._pieces.get(key) or Pieces(self._dispatch(engine), self.binding.streamed, limit)
        keep_recent(self._pieces, key, pieces, MAX_ENGINES_IN_PIECES)
        output = pieces.run(call.as_given, call.weights)
        if pieces.tally.runs:
            report.add(manifest, pieces.tally, replayed=False)
        else:
            report.pytorch["No block ran on the engine."] += 1
        if patch := call.patch or self.binding.patch:
            report.note(f"Python ran between the blocks, because {patch}.")
        for note in sorted(pieces.notes):
            report.note(note)
        self._note_blocks_in_pytorch(engine, report)
        return output, not pieces.out_of_memory

    def free(self) -> None:
        self._routes.clear()
        self._pieces.clear()
        self._fp8_copies.clear()

    def _dispatch(self, engine: Engine) -> Dispatch:
        kinds = {block: kind for block, kind in self.binding.kinds.items() if kind in engine.kinds}
        return Dispatch(engine, self._family, kinds, self._host, self._fp8_copies)

    def _unknown_blocks(self, engine: Engine) -> int:
        """The first and last layers do not count: some engines have no choices for them."""
        if engine.kinds not in self._unknown:
            others = [block for block, kind in self.binding.kinds.items() if kind not in engine.kinds]
            self._unknown[engine.kinds] = sum(bool(self._family.block(block)) for block in others)
        return self._unknown[engine.kinds]

    def _note_blocks_in_pytorch(self, engine: Engine, report: Report) -> None:
        if left_out := self.binding.left_out:
            report.note(f"{len(left_out)} blocks ran in PyTorch: {left_out[0]}.")
        if unknown := self._unknown_blocks(engine):
            report.note(f"{unknown} blocks ran in PyTorch: their settings differ from those of the engine.")

    def _open(self, manifest: Manifest, engine: Engine, call: Call, report: Report) -> _Route:
        oldest = next(iter(self._routes), None)
        # An image with more shapes than routes would otherwise capture anew at every call.
        if len(self._routes) >= MAX_ROUTES and self._routes[oldest].last_image is not report:
            del self._routes[oldest]
        dispatch, replay = self._dispatch(engine), None
        if call.worth_a_graph and engine.can_be_captured and len(self._routes) < MAX_ROUTES:
            try:
                replay = Replay(dispatch, call, self._shares_halves(manifest, engine, call))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                log.debug("Capture failed", exc_info=True)
                report.note(f"The call runs without a CUDA graph ({summary(error)}).")
        return _Route(dispatch, replay, report)

    def _shares_halves(self, manifest: Manifest, engine: Engine, call: Call) -> bool:
        possible = call.guided and manifest.shares_halves and manifest.spec.is_exact(call.shape)
        return possible and not (self._unknown_blocks(engine) or call.key in self._unequal or call.halves_differ())


def _check(call: Call, output: Any, expected: Any, limit: float) -> None:
    if call.miniature:
        accuracy.require(accuracy.check_by_miniature(output, expected, call.forward, call.miniature, limit))
        return

    def truth() -> list[Tensor]:
        return tensors_in(accuracy.in_float32(call.forward, call.inputs))

    accuracy.require_of_each(tensors_in(output), tensors_in(expected), truth, limit)
