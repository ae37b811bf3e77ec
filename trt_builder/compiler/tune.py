"""The tuner: time every tactic to run each part on this card, and keep the fastest that is accurate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .. import backends
from ..backends import fused, inductor
from ..backends.attention import attention_tactics
from ..core.errors import summary
from ..models import accuracy
from ..runtime.engine import Engine, needs_tuning
from ..store import Manifest
from ..store.manifest import ATTENTION, FP8, IN_PARTS, PYTORCH, TUNER, Choice, PlanRecord
from .blocks import check_blocks, host_ms
from .context import BuildContext
from .link import Link
from .plans import Plans, suits_inductor
from .survey import Use
from .trial import Runner, Trial


@dataclass
class _Candidates:
    """The plans that compete for one choice, and why others do not."""

    choice: Choice
    plans: dict[str, PlanRecord | None] = field(default_factory=dict)
    """Our own kernels have no record."""
    rejected: dict[str, str] = field(default_factory=dict)


def tune(context: BuildContext, plans: Plans, engine: Manifest, link: Link) -> Manifest:
    if not needs_tuning(engine):
        return engine
    pending, tuner = _prepare(context, plans, link), _Tuner(context, link)
    link.wait_for_idle()
    with context.on_device():
        # A whole block competes with the sum of its parts, so those are settled first.
        for index, candidates in enumerate(
            sorted(pending, key=lambda candidates: candidates.choice.tactic == IN_PARTS)
        ):
            link.progress("timing each tactic", 0.7 + 0.2 * index / len(pending))
            tuner.settle(candidates)
            context.free_memory()
        timed = {choice.block for choice in tuner.choices if choice.timings} if context.family.block_by_block else None
        calls = [call for call in context.survey.block_calls(context.spec.call) if timed is None or call.block in timed]
        theirs = sum(call.count * link.undisturbed(functools.partial(host_ms, context, call)) for call in calls)
        link.progress("comparing with the host's blocks", 0.95)
        error = check_blocks(context, tuner.choices)
    tuned = context.manifest(tuner.choices, [*engine.graphs, *plans.graphs], error)
    return replace(tuned, speedup=theirs / tuner.network_ms(), tuner=TUNER)


def _prepare(context: BuildContext, plans: Plans, link: Link) -> list[_Candidates]:
    backend = context.spec.environment.backend
    pending = [_Candidates(choice) for choice in context.survey.choices(context.spec)]
    parts = [candidates for candidates in pending if candidates.choice.part != ATTENTION]
    entries = []
    if inductor.is_available(context.device):
        entries += [(c, backends.INDUCTOR) for c in parts if suits_inductor(c.choice)]
    if backend != backends.TORCH:
        entries += [(candidates, backend) for candidates in parts]
    if fused.can_be_fast(context.device, context.dtype):
        entries += [(c, fused.TRITON) for c in pending if _has_kernels(context, c.choice)]
    entries += [(candidates, FP8) for candidates in parts if context.takes_fp8(candidates.choice)]
    wanted = [(candidates.choice, tactic) for candidates, tactic in entries]
    results = plans.make(wanted, lambda done: link.progress("compiling other tactics", 0.1 + 0.6 * done))
    for (candidates, tactic), result in zip(entries, results, strict=True):
        if isinstance(result, BaseException):
            candidates.rejected[tactic] = summary(result)
        else:
            candidates.plans[tactic] = result
    return pending


def _has_kernels(context: BuildContext, choice: Choice) -> bool:
    if choice.part == ATTENTION:  # Ours is for a few keys.
        return not context.family.block_by_block
    return context.family.part(choice.part).fused is not None


class _Tuner:
    def __init__(self, context: BuildContext, link: Link) -> None:
        self._context, self._link = context, link
        self._uses = context.survey.uses(context.spec.call)
        self.choices: list[Choice] = []

    def settle(self, candidates: _Candidates) -> None:
        choice, rejected = candidates.choice, candidates.rejected
        trial = Trial(self._context, choice)
        timings = {IN_PARTS: self._parts_ms(choice)} if choice.tactic == IN_PARTS else {}
        errors = {}
        for name, prepare in self._tactics(candidates, trial).items():
            try:
                tactic = prepare()
                verdict = trial.check(tactic, accuracy.block_limit_for(name))
                if verdict.passed:
                    errors[name] = verdict.error
                    timings[name] = self._link.undisturbed(functools.partial(trial.time, tactic))
                else:
                    rejected[name] = f"It gave {verdict}."
            except Exception as error:  # A tactic that fails for any reason just loses.
                rejected[name] = summary(error)
        best = min(timings, key=timings.__getitem__, default=choice.tactic)
        choice = replace(choice, tactic=best, plan=candidates.plans.get(best), error=errors.get(best, 0.0))
        self.choices.append(replace(choice, timings=timings, rejected=rejected))

    def network_ms(self) -> float:
        """The time of all blocks in one call."""
        whole = [use for use in self._uses if use.optional]
        covered = {use.block for use in whole}
        return self._ms(whole + [use for use in self._uses if use.block not in covered])

    def _tactics(self, candidates: _Candidates, trial: Trial) -> dict[str, Callable[[], Runner]]:
        if candidates.choice.part == ATTENTION:
            attentions = attention_tactics(self._context.host)
            if self._context.device.type == "cuda":
                del attentions[PYTORCH]  # It is one of the others.
            if fused.TRITON not in candidates.plans:
                attentions.pop(fused.TRITON, None)
            return {name: functools.partial(trial.with_attention, tactic) for name, tactic in attentions.items()}
        tactics: dict[str, Callable[[], Runner]] = {
            name: functools.partial(trial.on_plan, name, record)
            if record
            else functools.partial(trial.on_kernels, name)
            for name, record in candidates.plans.items()
        }
        return tactics if candidates.choice.tactic == IN_PARTS else tactics | {PYTORCH: lambda: trial.in_pytorch}

    def _parts_ms(self, whole: Choice) -> float:
        return self._ms([use for use in self._uses if use.block == whole.block and not use.optional])

    def _ms(self, uses: list[Use]) -> float:
        engine = Engine(self.choices, self._context.plan)
        choices = [engine.choice(use.kind, use.part, use.shapes) for use in uses]
        return sum(choice.timings.get(choice.tactic, 0.0) for choice in choices if choice)
