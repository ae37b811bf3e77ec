"""The tuner: time every way to run each part on this card, and keep the fastest that is accurate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .. import backends
from ..backends import fused, inductor
from ..backends.attention import attention_ways
from ..core.errors import summary
from ..models import accuracy
from ..runtime.engine import Engine, needs_tuning
from ..store import Manifest
from ..store.manifest import ATTENTION, FP8, IN_PARTS, PYTORCH, TUNER, Choice, PlanRecord
from .blocks import check_blocks, host_ms
from .context import Site
from .link import Link
from .plans import Plans, suits_inductor
from .survey import Use
from .trial import Trial, Way


@dataclass
class _Contest:
    """The plans that compete for one choice, and why others do not."""

    choice: Choice
    plans: dict[str, PlanRecord | None] = field(default_factory=dict)
    """Our own kernels have no record."""
    rejected: dict[str, str] = field(default_factory=dict)


def tune(site: Site, plans: Plans, engine: Manifest, link: Link) -> Manifest:
    if not needs_tuning(engine):
        return engine
    contests, tuner = _prepare(site, plans, link), _Tuner(site, link)
    link.wait_for_idle()
    with site.on_device():
        # A whole block competes with the sum of its parts, so those are settled first.
        for index, contest in enumerate(sorted(contests, key=lambda contest: contest.choice.way == IN_PARTS)):
            link.progress("timing each way", 0.7 + 0.2 * index / len(contests))
            tuner.settle(contest)
            site.free_memory()
        timed = {choice.block for choice in tuner.choices if choice.timings} if site.family.block_by_block else None
        calls = [call for call in site.survey.block_calls(site.spec.call) if timed is None or call.block in timed]
        theirs = sum(call.count * link.undisturbed(functools.partial(host_ms, site, call)) for call in calls)
        link.progress("comparing with the host's blocks", 0.95)
        error = check_blocks(site, tuner.choices)
    tuned = site.manifest(tuner.choices, [*engine.graphs, *plans.graphs], error)
    return replace(tuned, speedup=theirs / tuner.network_ms(), tuner=TUNER)


def _prepare(site: Site, plans: Plans, link: Link) -> list[_Contest]:
    backend = site.spec.environment.backend
    contests = [_Contest(choice) for choice in site.survey.choices(site.spec)]
    parts = [contest for contest in contests if contest.choice.part != ATTENTION]
    entries = []
    if inductor.is_available(site.device):
        entries += [(c, backends.INDUCTOR) for c in parts if suits_inductor(c.choice)]
    if backend != backends.TORCH:
        entries += [(contest, backend) for contest in parts]
    if fused.can_be_fast(site.device, site.dtype):
        entries += [(c, fused.TRITON) for c in contests if _has_kernels(site, c.choice)]
    entries += [(contest, FP8) for contest in parts if site.takes_fp8(contest.choice)]
    wanted = [(contest.choice, way) for contest, way in entries]
    results = plans.make(wanted, lambda done: link.progress("compiling other ways", 0.1 + 0.6 * done))
    for (contest, way), result in zip(entries, results, strict=True):
        if isinstance(result, BaseException):
            contest.rejected[way] = summary(result)
        else:
            contest.plans[way] = result
    return contests


def _has_kernels(site: Site, choice: Choice) -> bool:
    if choice.part == ATTENTION:  # Ours is for a few keys.
        return not site.family.block_by_block
    return site.family.part(choice.part).fused is not None


class _Tuner:
    def __init__(self, site: Site, link: Link) -> None:
        self._site, self._link = site, link
        self._uses = site.survey.uses(site.spec.call)
        self.choices: list[Choice] = []

    def settle(self, contest: _Contest) -> None:
        choice, rejected = contest.choice, contest.rejected
        trial = Trial(self._site, choice)
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.way == IN_PARTS else {}
        errors = {}
        for name, prepare in self._ways(contest, trial).items():
            try:
                way = prepare()
                verdict = trial.check(way, accuracy.block_limit_for(name))
                if verdict.passed:
                    errors[name] = verdict.error
                    timings[name] = self._link.undisturbed(functools.partial(trial.time, way))
                else:
                    rejected[name] = f"It gave {verdict}."
            except Exception as error:  # A way that fails for any reason just loses.
                rejected[name] = summary(error)
        best = min(timings, key=timings.__getitem__, default=choice.way)
        choice = replace(choice, way=best, plan=contest.plans.get(best), error=errors.get(best, 0.0))
        self.choices.append(replace(choice, timings=timings, rejected=rejected))

    def network_ms(self) -> float:
        """The time of all blocks in one call."""
        whole = [use for use in self._uses if use.optional]
        covered = {use.block for use in whole}
        return self._ms(whole + [use for use in self._uses if use.block not in covered])

    def _ways(self, contest: _Contest, trial: Trial) -> dict[str, Callable[[], Way]]:
        if contest.choice.part == ATTENTION:
            attentions = attention_ways(self._site.host)
            if self._site.device.type == "cuda":
                del attentions[PYTORCH]  # It is one of the others.
            if fused.TRITON not in contest.plans:
                attentions.pop(fused.TRITON, None)
            return {name: functools.partial(trial.with_attention, way) for name, way in attentions.items()}
        ways: dict[str, Callable[[], Way]] = {
            name: functools.partial(trial.on_plan, name, record)
            if record
            else functools.partial(trial.on_kernels, name)
            for name, record in contest.plans.items()
        }
        return ways if contest.choice.way == IN_PARTS else ways | {PYTORCH: lambda: trial.in_pytorch}

    def _parts_ms(self, whole: Choice) -> float:
        return self._ms([use for use in self._uses if use.block == whole.block and not use.optional])

    def _ms(self, uses: list[Use]) -> float:
        engine = Engine(self.choices, self._site.plan)
        choices = [engine.choice(use.kind, use.part, use.shapes) for use in uses]
        return sum(choice.timings.get(choice.way, 0.0) for choice in choices if choice)
