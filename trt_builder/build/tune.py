"""The tuner: time every way to run each part on this card, and keep the fastest that is accurate."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from .. import backends
from ..backends import inductor
from ..backends.attention import attention_ways
from ..backends.plan import Plan
from ..errors import summary
from ..runtime.engine import Engine, needs_tuning
from ..store import Manifest
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice
from .blocks import check_blocks, host_ms
from .link import Link
from .plans import MadePlan, Plans
from .site import Site
from .survey import Use
from .trial import Trial, Way


@dataclass
class _Contest:
    """The plans that compete for one choice, and why others do not."""

    choice: Choice
    plans: dict[str, MadePlan] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)

    def enter(self, way: str, make: Callable[[], MadePlan]) -> None:
        try:
            self.plans[way] = make()
        except Exception as error:  # A way that fails for any reason just loses.
            self.rejected[way] = summary(error)


def tune(site: Site, engine: Manifest, link: Link) -> Manifest:
    if not needs_tuning(engine):
        return engine
    contests = _prepare(site, link)
    tuner = _Tuner(site, link)
    # A whole block competes with the sum of its parts, so those are settled first.
    for index, contest in enumerate(sorted(contests, key=lambda contest: contest.choice.way == IN_PARTS)):
        link.progress(f"timing part {index + 1} of {len(contests)}", 0.7 + 0.2 * index / len(contests))
        tuner.settle(contest)
        site.free_memory()
    calls = site.survey.block_calls(site.spec.call)
    theirs = sum(call.count * link.undisturbed(functools.partial(host_ms, site, call)) for call in calls)
    link.progress("comparing with the host's blocks", 0.95)
    error = check_blocks(site, tuner.engine())
    graphs = tuple(sorted({*engine.graphs, *site.exporters.graphs}))
    return Manifest(site.spec, tuple(tuner.choices), graphs, error, time.time(), theirs / tuner.network_ms())


def _prepare(site: Site, link: Link) -> list[_Contest]:
    """Make every plan before any is timed, so that no compiler shares the card with a measurement."""
    plans, backend = Plans(site), site.spec.environment.backend
    contests = [_Contest(choice) for choice in site.survey.choices(site.spec)]
    with_plans = [contest for contest in contests if contest.choice.part != ATTENTION]
    orders: list[Future[MadePlan]] = []
    if backend != backends.TORCH:
        orders = [plans.on_backend(contest.choice) for contest in with_plans]
    for contest, order in zip(with_plans, orders, strict=False):
        contest.enter(backend, order.result)
    if inductor.is_available(site.device):
        exact = [contest for contest in with_plans if contest.choice.exact and contest.choice.way != IN_PARTS]
        for index, contest in enumerate(exact):
            link.progress(f"compiling part {index + 1} of {len(exact)}", 0.1 + 0.6 * index / len(exact))
            link.wait_for_idle()  # Inductor times its kernels too.
            contest.enter(backends.INDUCTOR, functools.partial(plans.with_inductor, contest.choice))
            site.free_memory()
    return contests


class _Tuner:
    def __init__(self, site: Site, link: Link) -> None:
        self._site, self._link = site, link
        self._uses = site.survey.uses(site.spec.call)
        self._loaded: dict[str, Plan] = {}
        self.choices: list[Choice] = []

    def engine(self) -> Engine:
        return Engine(self.choices, lambda way, record: self._loaded[record.key])

    def settle(self, contest: _Contest) -> None:
        choice, rejected = contest.choice, contest.rejected
        self._link.wait_for_idle()
        trial = Trial(self._site, choice, choice.usual)
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.way == IN_PARTS else {}
        errors = {}
        for name, prepare in self._ways(contest, trial).items():
            try:
                way = prepare()
                verdict = trial.check(way)
                if verdict.passed:
                    errors[name] = verdict.error
                    timings[name] = self._link.undisturbed(functools.partial(trial.time, way))
                else:
                    rejected[name] = f"It gave {verdict}."
            except Exception as error:
                rejected[name] = summary(error)
        best = min(timings, key=timings.__getitem__, default=choice.way)
        choice = replace(choice, way=best, error=errors.get(best, 0.0), timings=timings, rejected=rejected)
        if plan := contest.plans.get(best):
            self._loaded[plan.key] = plan.loaded
            choice = replace(choice, plan=plan.record(self._site))
        contest.plans.clear()
        self.choices.append(choice)

    def network_ms(self) -> float:
        """The time of all blocks in one call."""
        engine = self.engine()
        whole = {use.block: _ms(engine, use) for use in self._uses if use.optional}
        return sum(whole.values()) + sum(_ms(engine, use) for use in self._uses if use.block not in whole)

    def _ways(self, contest: _Contest, trial: Trial) -> dict[str, Callable[[], Way]]:
        if contest.choice.part == ATTENTION:
            attentions = attention_ways(self._site.host)
            if self._site.device.type == "cuda":
                del attentions[PYTORCH]  # It is one of the others.
            return {name: functools.partial(trial.with_attention, way) for name, way in attentions.items()}
        ways: dict[str, Callable[[], Way]] = {
            name: functools.partial(trial.on_plan, plan.loaded) for name, plan in contest.plans.items()
        }
        return ways if contest.choice.way == IN_PARTS else ways | {PYTORCH: lambda: trial.in_pytorch}

    def _parts_ms(self, whole: Choice) -> float:
        engine = self.engine()
        return sum(_ms(engine, use) for use in self._uses if use.block == whole.block and not use.optional)


def _ms(engine: Engine, use: Use) -> float:
    choice = engine.choice(use.kind, use.part, use.shapes)
    return choice.timings.get(choice.way, 0.0) if choice else 0.0
