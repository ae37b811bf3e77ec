"""The tuner: time every way to run each part on this card, and keep the fastest that is accurate."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from .. import backends
from ..backends import inductor
from ..backends.attention import attention_ways
from ..backends.plan import Plan
from ..errors import summary
from ..runtime.engine import Engine, is_stale
from ..store import Manifest
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice
from .blocks import check_blocks, host_ms
from .link import Link
from .plans import MadePlan, Plans
from .site import Site
from .survey import Use
from .trial import Trial, Way


def tune(site: Site, engine: Manifest, link: Link) -> Manifest:
    if engine.speedup is not None and not any(map(is_stale, engine.choices)):
        return engine
    tuner = _Tuner(site, link)
    drafts = site.survey.choices(site.spec)
    # A whole block competes with the sum of its parts, so those are settled first.
    drafts.sort(key=lambda choice: choice.way == IN_PARTS)
    orders = [tuner.order(choice) for choice in drafts]
    for order in filter(None, orders):
        order.exception()  # No thread may be compiling on the card while anything is timed.
    for index, (choice, order) in enumerate(zip(drafts, orders, strict=True)):
        link.progress(f"timing part {index + 1} of {len(drafts)}", 0.1 + 0.8 * index / len(drafts))
        tuner.settle(choice, order)
        site.free_memory()
    link.progress("comparing with the host's blocks", 0.9)
    error = check_blocks(site, tuner.engine())
    calls = site.survey.block_calls(site.spec.call)
    theirs = sum(call.count * link.undisturbed(lambda call=call: host_ms(site, call)) for call in calls)  # type: ignore[misc]
    graphs = tuple(sorted({*engine.graphs, *site.exporters.graphs}))
    return Manifest(site.spec, tuple(tuner.choices), graphs, error, time.time(), theirs / tuner.network_ms())


class _Tuner:
    def __init__(self, site: Site, link: Link) -> None:
        self._site, self._link, self._plans = site, link, Plans(site)
        self._backend = site.spec.environment.backend
        self._uses = site.survey.uses(site.spec.call)
        self._loaded: dict[str, Plan] = {}
        self.choices: list[Choice] = []

    def order(self, choice: Choice) -> "Future[MadePlan] | None":
        return None if self._backend == backends.TORCH or choice.part == ATTENTION else self._plans.on_backend(choice)

    def engine(self) -> Engine:
        return Engine(self.choices, lambda way, record: self._loaded[record.key])

    def settle(self, choice: Choice, order: "Future[MadePlan] | None") -> None:
        if choice.way == IN_PARTS and order is None:
            self.choices.append(choice)
            return
        self._link.wait_for_idle()
        trial, made = Trial(self._site, choice, choice.usual), {}
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.way == IN_PARTS else {}
        errors, rejected = {}, {}
        for name, prepare in self._candidates(choice, trial, order).items():
            try:
                way = prepare()
                if isinstance(way, MadePlan):
                    made[name], way = way, trial.on_plan(way.loaded)
                verdict = trial.check(way)
                if verdict.passed:
                    errors[name], timings[name] = verdict.error, self._time(trial, way)
                else:
                    rejected[name] = f"It gave {verdict}."
            except Exception as error:  # A way that fails for any reason just loses.
                rejected[name] = summary(error)
        best = min(timings, key=timings.__getitem__, default=choice.way)
        plan = made.get(best)
        if plan:
            self._loaded[plan.key] = plan.loaded
        record = plan.record(self._site) if plan else None
        error = errors.get(best, 0.0)
        self.choices.append(replace(choice, way=best, plan=record, error=error, timings=timings, rejected=rejected))

    def network_ms(self) -> float:
        """The time of all blocks in one call."""
        engine = self.engine()
        whole = {use.block: self._ms(engine, use) for use in self._uses if use.optional}
        return sum(whole.values()) + sum(self._ms(engine, use) for use in self._uses if not whole.get(use.block))

    def _candidates(
        self, choice: Choice, trial: Trial, order: "Future[MadePlan] | None"
    ) -> dict[str, Callable[[], Way | MadePlan]]:
        candidates: dict[str, Callable[[], Way | MadePlan]] = {}
        if choice.part == ATTENTION:
            for name, attention in attention_ways(self._site.host).items():
                if name != PYTORCH or self._site.device.type != "cuda":  # On a card, it is one of the others.
                    candidates[name] = lambda attention=attention: trial.with_attention(attention)  # type: ignore[misc]
            return candidates
        if order:
            candidates[self._backend] = order.result
        if choice.way != IN_PARTS:
            candidates[PYTORCH] = lambda: trial.in_pytorch
            if choice.exact and inductor.is_available(self._site.device):
                candidates[backends.INDUCTOR] = lambda: self._plans.with_inductor(choice)
        return candidates

    def _time(self, trial: Trial, way: Way) -> float:
        return self._link.undisturbed(lambda: trial.time(way))

    def _parts_ms(self, whole: Choice) -> float:
        engine = self.engine()
        return sum(self._ms(engine, use) for use in self._uses if use.block == whole.block and not use.optional)

    @staticmethod
    def _ms(engine: Engine, use: Use) -> float:
        choice = engine.choice(use.kind, use.part, use.shapes)
        return choice.timings.get(choice.way, 0.0) if choice else 0.0
