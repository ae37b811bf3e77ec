"""The tuner: time every tactic for each part on this card, and keep the fastest that is accurate."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...backends import conditions
from ...backends.registry import TACTICS
from ...core.errors import summary
from ...core.sources import is_current
from ...runtime.engine import Engine, needs_tuning
from ...store import Manifest
from ...store.manifest import IN_PARTS, TUNER, Choice, PlanRecord
from ..block_checks import check_blocks, host_ms
from ..context import BuildContext
from ..plans import Plans, is_a_fault
from ..process.link import Link
from ..process.request import WAITING_FOR_IDLE
from ..shape_analysis import ShapeAnalysis, Use
from .part_tester import PartTester
from .speedup import speedup_of, without_idle_plans

_WORTH_PREPARING_MS = 0.03


@dataclass
class _Candidates:
    """The plans that compete for one choice, and why others do not."""

    choice: Choice
    plans: dict[str, PlanRecord | None] = field(default_factory=dict)
    """By tactic. PyTorch's kernels and our own have no record."""
    rejected: dict[str, str] = field(default_factory=dict)
    uncompiled: tuple[str, ...] = ()


def tune(context: BuildContext, plans: Plans, engine: Manifest, link: Link, in_host: Sequence[str] = ()) -> Manifest:
    holding = conditions.that_hold(in_host, context.device)
    if not needs_tuning(engine, holding):
        return engine
    pending, tuner = _prepare(context, plans, link), _Tuner(context, link)
    link.progress(WAITING_FOR_IDLE, 0.7)
    link.wait_for_idle()
    with context.on_device(), conditions.imposed(holding):
        # A whole block competes with the sum of its parts, so those are settled first.
        for index, candidates in enumerate(sorted(pending, key=lambda each: each.choice.tactic == IN_PARTS)):
            link.progress("timing each tactic", 0.7 + 0.2 * index / len(pending))
            tuner.settle(candidates)
            context.free_memory()
        if isinstance(analysis := context.analysis, ShapeAnalysis):
            choices, timed = tuner.choices, {choice.kind for choice in tuner.choices if choice.timings}
            calls = [call for call in analysis.block_calls(context.spec.call) if call.kind in timed]
            theirs = sum(call.count * link.undisturbed(functools.partial(host_ms, context, call)) for call in calls)
            speedup = theirs / tuner.network_ms()
        else:
            choices = without_idle_plans(tuner.choices)
            speedup = speedup_of(context, analysis, choices, link)
        link.progress("comparing with the host's blocks", 0.95)
        error = check_blocks(context, choices)
    tuned = context.manifest(choices, [*engine.graphs, *plans.graphs], error)
    traces = tuple(replace(x, tuned_with=holding) if is_current(x.source) else x for x in tuned.traces)
    return replace(tuned, speedup=speedup, tuner=TUNER, tuned_with=holding, traces=traces)


def _prepare(context: BuildContext, plans: Plans, link: Link) -> list[_Candidates]:
    analysis, spec = context.analysis, context.spec
    pending = list(
        map(
            _Candidates, analysis.choices(spec) if isinstance(analysis, ShapeAnalysis) else analysis.choices(spec, True)
        )
    )
    entries = [(each, tactic) for each in pending for tactic in context.tactics_for(each.choice)]
    entries.sort(key=lambda entry: entry[1].compile is None)  # Those take longest.
    wanted = [(candidates.choice, tactic) for candidates, tactic in entries]
    results = plans.make(wanted, lambda done: link.progress("compiling other tactics", 0.1 + 0.6 * done))
    for (candidates, tactic), result in zip(entries, results, strict=True):
        if isinstance(result, BaseException):
            candidates.rejected[tactic.name] = summary(result)
            candidates.uncompiled += (tactic.name,) * is_a_fault(result)
        else:
            candidates.plans[tactic.name] = result
    return pending


class _Tuner:
    def __init__(self, context: BuildContext, link: Link) -> None:
        self._context, self._link = context, link
        self._uses = context.analysis.uses(context.spec.call) if isinstance(context.analysis, ShapeAnalysis) else []
        self.choices: list[Choice] = []

    def settle(self, candidates: _Candidates) -> None:
        choice, rejected = candidates.choice, candidates.rejected
        tester = PartTester(self._context, choice)
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.tactic == IN_PARTS else {}
        errors = {}
        for name, record in candidates.plans.items():
            try:
                if record and TACTICS[name].tune:
                    record = self._link.undisturbed(functools.partial(tester.tuned, TACTICS[name], record))
                    candidates.plans[name] = record
                runner = tester.runner(TACTICS[name], record)
                verdict = tester.check(runner, TACTICS[name])
                if verdict.passed:
                    errors[name] = verdict.error
                    timings[name] = self._link.undisturbed(functools.partial(tester.time, runner))
                else:
                    rejected[name] = f"It gave {verdict}."
            except Exception as error:  # A tactic that fails for any reason just loses.
                rejected[name] = summary(error)
        # A traced block's lossy attentions are chosen at each call, by these timings and by what is asked for then.
        usual = (name for name in timings if not (choice.heads and TACTICS[name].approximate))
        handicapped = {name: timings[name] + _WORTH_PREPARING_MS * self._starts_slowly(name) for name in usual}
        best = min(handicapped, key=handicapped.__getitem__, default=choice.tactic)
        if self._starts_slowly(best):
            with suppress(RuntimeError):  # It only spares the host a wait.
                tester.meet_other_lengths(TACTICS[best])
        choice = replace(choice, tactic=best, plan=candidates.plans.get(best), error=errors.get(best, 0.0))
        self.choices.append(replace(choice, timings=timings, rejected=rejected, uncompiled=candidates.uncompiled))

    def network_ms(self) -> float:
        """Return the time of all blocks in one call."""
        whole = [use for use in self._uses if use.optional]
        covered = {use.block for use in whole}
        return self._ms(whole + [use for use in self._uses if use.block not in covered])

    def _starts_slowly(self, tactic: str) -> bool:
        """Tell whether a tactic would often pay for a new shape, as it does in traced blocks."""
        return tactic in TACTICS and TACTICS[tactic].prepares_each_shape and self._context.spec.traced

    def _parts_ms(self, whole: Choice) -> float:
        return self._ms([use for use in self._uses if use.block == whole.block and not use.optional])

    def _ms(self, uses: list[Use]) -> float:
        engine = Engine(self.choices, self._context.plan)
        choices = [engine.choice(use.kind, use.part, use.shapes) for use in uses]
        return sum(choice.timings.get(choice.tactic, 0.0) for choice in choices if choice)
