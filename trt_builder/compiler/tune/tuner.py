"""The tuner: time every tactic for each part on this card, and keep the fastest that is accurate."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ...backends import conditions
from ...backends.registry import TACTICS
from ...backends.tactic import Tactic
from ...core.errors import BuildFailed, is_out_of_memory, summary
from ...core.sources import is_current
from ...cuda.timing import race
from ...runtime.engine import Engine, needs_tuning
from ...store import Manifest
from ...store.manifest import IN_PARTS, TUNER, UNSTEADY, Choice, PlanRecord
from ..block_checks import check_blocks, host_timer
from ..context import BuildContext
from ..plans import Plans, is_a_fault
from ..process.link import Link
from ..process.request import WAITING_FOR_A_TURN, Request
from ..shape_analysis import BlockCall, ShapeAnalysis, Use
from .part_tester import PartTester, Runner
from .speedup import speedup_of, without_idle_plans

_WORTH_PREPARING_MS = 0.03
_TOO_SHORT_TO_TELL_MS = 0.1


@dataclass
class _Candidates:
    """The plans that compete for one choice, and why others do not."""

    choice: Choice
    plans: dict[str, PlanRecord | None] = field(default_factory=dict)
    """By tactic. PyTorch's kernels and our own have no record."""
    rejected: dict[str, str] = field(default_factory=dict)
    uncompiled: tuple[str, ...] = ()
    too_large: tuple[str, ...] = ()
    """For the memory that the host has left."""
    errors: dict[str, float] = field(default_factory=dict)
    """Of those that have passed their check."""


def tune(context: BuildContext, plans: Plans, engine: Manifest, link: Link, request: Request) -> Manifest:
    holding = conditions.that_hold(request.conditions, context.device)
    if not (request.tune_again or needs_tuning(engine, holding)):
        return engine
    pending, tuner = _prepare(context, plans, link), _Tuner(context, link, engine.choices)
    link.progress(WAITING_FOR_A_TURN, 0.7)
    with context.on_device(), conditions.imposed(holding):
        # A whole block competes with the sum of its parts, so those are settled first.
        for index, candidates in enumerate(sorted(pending, key=lambda each: each.choice.tactic == IN_PARTS)):
            link.in_a_turn(functools.partial(tuner.settle, candidates), context.leave_the_card)
            link.progress("timing each tactic, between images", 0.7 + 0.2 * (index + 1) / len(pending))
        if isinstance(analysis := context.analysis, ShapeAnalysis):
            choices, speedup = tuner.choices, tuner.speedup(analysis)
        else:
            choices = without_idle_plans(tuner.choices)
            speedup = speedup_of(context, analysis, choices, link)
        link.end_turns()
        link.progress("comparing with the host's blocks", 0.95)
        error = check_blocks(context, choices)
    tuned = context.manifest(choices, [*engine.graphs, *plans.graphs], error)
    traces = tuple(replace(x, tuned_with=holding) if is_current(x.source) else x for x in tuned.traces)
    version = TUNER if tuner.was_steady else UNSTEADY
    return replace(tuned, speedup=speedup, tuner=version, tuned_with=holding, traces=traces)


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
    def __init__(self, context: BuildContext, link: Link, before: Sequence[Choice] = ()) -> None:
        self._context, self._link = context, link
        self._before = {x.key: x for x in before}
        self._uses = context.analysis.uses(context.spec.call) if isinstance(context.analysis, ShapeAnalysis) else []
        self.choices: list[Choice] = []
        self.was_steady = True

    def settle(self, candidates: _Candidates) -> None:
        """Choose among the candidates, in one turn. If that is cut short, their checks hold for the next."""
        choice, timers = candidates.choice, {}
        tester = PartTester(self._context, choice)
        for name in [name for name in candidates.plans if name not in candidates.rejected]:
            try:
                timers[name] = tester.timer(self._checked(tester, candidates, TACTICS[name]))
            except Exception as error:  # A tactic that fails for any reason just loses.
                self._link.require_the_turn()  # The host may have taken the memory.
                candidates.rejected[name] = summary(error)
                candidates.too_large += (name,) * is_out_of_memory(error)
            self._link.require_the_turn()
        times, is_steady = race(list(timers.values()))
        self._link.require_the_turn()
        self.was_steady &= is_steady or self._context.device.type != "cuda" or max(times) < _TOO_SHORT_TO_TELL_MS
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.tactic == IN_PARTS else {}
        timings |= dict(zip(timers, times, strict=True))
        # A traced block's lossy attentions are chosen at each call, by these timings and by what is asked for then.
        usual = (name for name in timings if not (choice.heads and TACTICS[name].approximate))
        handicapped = {name: timings[name] + _WORTH_PREPARING_MS * self._starts_slowly(name) for name in usual}
        best = min(handicapped, key=handicapped.__getitem__, default=choice.tactic)
        before = self._before.get(choice.key)
        if before and before.tactic in candidates.too_large:  # Nothing has beaten it.
            best, timings, candidates.errors[before.tactic] = before.tactic, before.timings, before.error
            del candidates.rejected[best]
        elif best in TACTICS:
            tester.meet_other_lengths(TACTICS[best])
        choice = replace(choice, tactic=best, plan=candidates.plans.get(best), error=candidates.errors.get(best, 0.0))
        self.choices.append(
            replace(choice, timings=timings, rejected=candidates.rejected, uncompiled=candidates.uncompiled)
        )

    def speedup(self, analysis: ShapeAnalysis) -> float:
        """Return the speed-up over the host's blocks in one call. Each takes turns with the parts that replace it."""

        def timer(choice: Choice) -> Callable[[], float]:
            try:
                tester = PartTester(self._context, choice)
                return tester.timer(tester.runner(TACTICS[choice.tactic], choice.plan))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return lambda: choice.timings[choice.tactic]

        def timed(call: BlockCall) -> tuple[float, float]:
            own = [use for use in self._uses if use.block == call.block]
            whole = [x for x in self._chosen([use for use in own if use.optional]) if x.tactic != IN_PARTS]
            parts = whole or self._chosen([use for use in own if not use.optional])
            (theirs, *ours), _ = race([host_timer(self._context, call), *map(timer, parts)])
            self._link.require_the_turn()
            return call.count * theirs, call.count * sum(ours)

        kinds = {choice.kind for choice in self.choices if choice.timings}
        calls = (call for call in analysis.block_calls(self._context.spec.call) if call.kind in kinds)
        times = [self._link.in_a_turn(functools.partial(timed, call), self._context.leave_the_card) for call in calls]
        return sum(theirs for theirs, _ in times) / sum(ours for _, ours in times)

    def _checked(self, tester: PartTester, candidates: _Candidates, tactic: Tactic) -> Runner:
        """Return what runs a candidate, with its own settings tuned. Raises if it is not accurate."""
        record = candidates.plans[tactic.name]
        if tactic.name in candidates.errors:
            return tester.runner(tactic, record)
        record = tester.tuned(tactic, record) if record and tactic.tune else record
        self._link.require_the_turn()
        verdict = tester.check(runner := tester.runner(tactic, record), tactic)
        if not verdict.passed:
            raise BuildFailed(f"It gave {verdict}.")
        candidates.plans[tactic.name], candidates.errors[tactic.name] = record, verdict.error
        return runner

    def _starts_slowly(self, tactic: str) -> bool:
        """Tell whether a tactic would often pay for a new shape, as it does in traced blocks."""
        return tactic in TACTICS and TACTICS[tactic].prepares_each_shape and self._context.spec.traced

    def _parts_ms(self, whole: Choice) -> float:
        parts = self._chosen([use for use in self._uses if use.block == whole.block and not use.optional])
        return sum(choice.timings[choice.tactic] for choice in parts)

    def _chosen(self, uses: list[Use]) -> list[Choice]:
        """Return the choice for each use, where one has been timed."""
        engine = Engine(self.choices, self._context.plan)
        choices = (engine.choice(use.kind, use.part, use.shapes) for use in uses)
        return [choice for choice in choices if choice and choice.tactic in choice.timings]
