"""What a loader's networks did during one run, and what a measurement says that they saved."""

import functools
import statistics
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ....core.host import Architecture
from .. import running

if TYPE_CHECKING:
    from ....cuda.timeline import Timeline
    from ....runtime.report import Report
    from .runs import Run

_SLOW_START = 0.2


@dataclass(frozen=True)
class Measurement:
    """The milliseconds of a step on each side, and the relative error of the latent after those steps."""

    pytorch_ms: float
    engine_ms: float
    error: float
    call_seconds: tuple[float, float]
    """For one call of the network, in PyTorch and on the engine."""

    @property
    def speedup(self) -> float:
        return self.pytorch_ms / self.engine_ms


MEASUREMENTS: dict[Hashable, Measurement] = {}
"""By `Pass.key`."""


@dataclass(eq=False)
class Pass:
    """One run of a sampler, of a VAE or of another network."""

    architecture: Architecture
    report: "Report"
    timeline: "Timeline"
    work: Hashable
    """Equal for passes of one size, with one model and the same patches. None if it cannot be measured."""
    own_measurement: Measurement | None = None
    """One that was taken with this pass's inputs. Its engine may have been tuned in between."""

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for passes that do the same work in the same way."""
        engines = tuple((name, self.report.speedups.get(name)) for name in self.report.engines)
        return self.work, engines, bool(self.report.fallbacks), bool(self.report.left_out)

    @property
    def measurement(self) -> Measurement | None:
        return MEASUREMENTS.get(self.key) or self.own_measurement

    @property
    def calls(self) -> list[float]:
        """The seconds of each call of the network."""
        return [call.total() for call in self.timeline.seconds()]

    @property
    def started_slowly(self) -> bool:
        """Whether its first call on an engine took long, as one does that has to load or to check something."""
        if not (self.report.engines and (calls := self.calls)):
            return False
        usual = calls[1:] or (self.measurement.call_seconds[1:] if self.measurement else calls)
        return calls[0] - statistics.median(usual) > _SLOW_START * sum(calls)

    @property
    def beside_the_engine(self) -> float:
        """The seconds in PyTorch of a pass whose blocks all ran on an engine. Its accuracy checks are among them."""
        from ....cuda.timeline import PYTORCH

        is_whole = self.report.engines and not (self.report.fallbacks or self.report.left_out)
        return sum(call[PYTORCH] for call in self.timeline.seconds()) if is_whole else 0.0

    @property
    def saved(self) -> float | None:
        """The seconds by which its calls beat PyTorch's measured ones. Their loading counts against them."""
        if (measured := MEASUREMENTS.get(self.key)) is None:
            return None
        (theirs, ours), calls = measured.call_seconds, self.calls
        return theirs * min(len(calls), sum(calls) / ours) - sum(calls)  # A shorter prompt is quicker for both.


@dataclass
class Passes:
    """All passes of one loader in one run."""

    run: "Run"
    is_placed: bool
    """The loader is a node of the workflow, and not the switch's."""
    orders: bool
    """It orders the engines that it lacks."""
    advice: str
    """For when nothing else is in the way."""
    all: list[Pass] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(each.architecture.label for each in self.all))

    @property
    def report(self) -> "Report":
        return functools.reduce(lambda a, b: a.joined(b), (each.report for each in self.all))

    @property
    def seconds(self) -> dict[str, float]:
        """The seconds in the networks, by kind."""
        from ....cuda.timeline import KINDS

        total = sum((call for each in self.all for call in each.timeline.seconds()), Counter[str]())
        return {kind: total[kind] for kind in KINDS}

    @property
    def can_be_measured(self) -> bool:
        return any(each.report.engines and each in self.all for each, _ in list(self.run.samplings.values()))

    @property
    def has_lost_an_engine(self) -> bool:
        return not all(map(running.store().find_intact, {name for each in self.all for name in each.report.engines}))


def saved_by(passes: list[Pass]) -> float | None:
    """Return the seconds that the measured passes have saved, less what the others may have spent on checks.

    None also where loading and checks have eaten the gain, since nothing tells how long PyTorch would have loaded.
    """
    if not (known := [saved for each in passes if (saved := each.saved) is not None]):
        return None
    checks = sum(each.beside_the_engine for each in passes if each.saved is None)
    if sum(known) >= checks:
        return sum(known) - checks
    is_unclear = checks > _SLOW_START * sum(sum(each.calls) for each in passes)
    return None if is_unclear or any(each.started_slowly for each in passes) else sum(known)
