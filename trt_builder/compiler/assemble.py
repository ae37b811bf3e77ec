"""The first build of an engine: a checked plan for every part, and no time spent on alternatives."""

import sys
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch

from .. import backends
from ..backends.registry import TACTICS
from ..backends.tensorrt_library import crash_remedy
from ..core.errors import BuildFailed, NotOnThisCard, UnsupportedModel, is_out_of_memory, summary
from ..core.reasons import Reason
from ..cuda.timing import race
from ..graph.part import Part
from ..models.unet.convolutional import DOWNSAMPLE, FIRST_LAYER
from ..models.unet.spatial_transformer import TO_IMAGE
from ..runtime.engine import is_stale
from ..store import Manifest, Spec
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice, PlanRecord
from .block_checks import check_blocks
from .context import BuildContext
from .plans import Plans, Result, is_a_fault
from .process.link import Link
from .process.request import is_tunable, starts_on_inductor
from .tune.part_tester import PartTester

# A plan gains by fusing layers, so these wait for the tuner, and the first image does not wait for them.
_SINGLE_LAYERS = (FIRST_LAYER.name, DOWNSAMPLE.name, TO_IMAGE.name)
_CUDNN, _LONG_ATTENTION = "cudnn", 2048


def assemble(context: BuildContext, plans: Plans, link: Link, before: Manifest | None = None) -> Manifest:
    """Build and check a plan for each part. An engine that gains traces keeps the choices that it had `before`."""
    spec, kept = context.spec, _kept(context, before)
    known = {choice.key for choice in kept}
    choices = [c for c in context.analysis.choices(spec) if c.key not in known]
    if spec.whole_blocks:
        whole = {choice.kind for choice in choices if choice.tactic == IN_PARTS}
        choices = [c for c in choices if c.tactic == IN_PARTS or not c.exact or c.kind not in whole]
    tactics = {index: tactic for index, choice in enumerate(choices) if (tactic := _first_tactic(context, choice))}
    tactics = dict(sorted(tactics.items(), key=lambda item: -_layers_in(context, choices[item[0]])))
    wanted = [(choices[index], TACTICS[tactic]) for index, tactic in tactics.items()]
    others = (choice for index, choice in enumerate(choices) if choice.heads and index not in tactics)
    wanted += [(choice, TACTICS[PYTORCH]) for choice in others]  # For the kernels of their inputs.
    results = plans.make(wanted, lambda done: link.progress("building plans", 0.1 + 0.7 * done))
    for (index, tactic), result in zip(tactics.items(), results, strict=False):
        with _or_left_out(context, choices, index, tactic):
            choices[index] = replace(choices[index], tactic=tactic, plan=_plan_or_raise(choices[index], result))
        if is_a_fault(result):
            choices[index] = replace(choices[index], uncompiled=tuple(choices[index].rejected))
    with context.on_device():
        for index, choice in enumerate(choices):
            link.progress("checking plans", 0.8 + 0.1 * index / len(choices))
            with _or_left_out(context, choices, index, choice.tactic):
                choices[index] = _checked(context, choice)
            context.free_memory()
        choices = [*kept, *choices]
        _require_some(context, choices)
        link.progress("comparing with the host's blocks", 0.9)
        error = check_blocks(context, choices)
    return context.manifest(choices, [*(before.graphs if before and kept else ()), *plans.graphs], error)


def _layers_in(context: BuildContext, choice: Choice) -> int:
    """Parts with more layers take longer. Started first, they leave no worker busy alone at the end."""
    return len(part.layers) if (part := context.part(choice)) else 0


def _kept(context: BuildContext, before: Manifest | None) -> list[Choice]:
    parts = {(choice.kind, choice.part) for choice in context.analysis.choices(context.spec)} if before else ()
    wanted = (c for c in (before.choices if before else ()) if (c.kind, c.part) in parts and not is_stale(c))
    return [c for c in wanted if not c.plan or context.store.lend_plan(c.plan.key, context.staging)]


def _first_tactic(context: BuildContext, choice: Choice) -> str | None:
    spec, suited = context.spec, {tactic.name: tactic for tactic in context.tactics_for(choice)}
    lossy = next((name for name, tactic in suited.items() if tactic.keeps_copies), None)
    if starts_on_inductor(spec):
        usual = (*_usual_winners(context.device, choice), backends.TRITON, backends.INDUCTOR)
        return next((name for name in usual if name in suited), None)
    is_planned = _gets_a_plan(spec, choice) and cast(Part, context.part(choice)).takes_plans
    return lossy or (spec.environment.backend if is_planned else None)


def _usual_winners(device: torch.device, choice: Choice) -> tuple[str, ...]:
    """Return the tactics that are known to beat Inductor's and PyTorch's own kernels on this kind of card."""
    if not _is_hopper(device):
        return ()
    if choice.part != ATTENTION:
        return (backends.INDUCTOR_INT8,)
    return (_CUDNN,) * (min(shape[1] for shape in choice.usual) >= _LONG_ATTENTION)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == backends.HOPPER


@contextmanager
def _or_left_out(context: BuildContext, choices: list[Choice], index: int, tactic: str) -> Iterator[None]:
    """Give a part to PyTorch if its plan fails, as that of any traced code may, or Inductor or Triton here."""
    choice = choices[index]
    try:
        yield
    except Exception as error:
        fatal = (
            not context.spec.traced or isinstance(error, OSError | ImportError | MemoryError) or is_out_of_memory(error)
        )
        optional = tactic in (backends.INDUCTOR, backends.INDUCTOR_INT8, backends.TRITON, _CUDNN)
        if fatal and not optional and not isinstance(error, NotOnThisCard):
            raise
        loser = tactic if optional else context.spec.environment.backend
        choices[index] = replace(choice, tactic=PYTORCH, plan=None, rejected={loser: summary(error)})


def _require_some(context: BuildContext, choices: list[Choice]) -> None:
    parts = [choice for choice in choices if choice.part != ATTENTION]
    # A stage's engine is stored all the same, so that nothing builds it again.
    if not context.spec.architecture.is_stage and all(context.spec.environment.backend in x.rejected for x in parts):
        print(
            *(cause for choice in parts for cause in choice.rejected.values()), sep="\n", file=sys.stderr
        )  # For the log.
        causes = [Reason.load(trace.reason) for trace in context.traces if trace.reason and not parts]
        why = causes[0] if causes else "none of them could be compiled"
        raise UnsupportedModel(f"No block of {context.spec.architecture} can run on plans: {why}.")


def _gets_a_plan(spec: Spec, choice: Choice) -> bool:
    if spec.environment.backend == backends.TORCH or choice.part == ATTENTION:
        return False
    if choice.tactic == IN_PARTS:
        return spec.whole_blocks
    # A static profile needs ranged plans only for smaller batches. They would double the wait for the first image,
    # so the tuner builds them; until then those calls run PyTorch's kernels in the CUDA graph.
    if spec.profile.is_static and is_tunable(spec) and not spec.traced:
        return choice.exact and choice.part not in _SINGLE_LAYERS
    return True


def _plan_or_raise(choice: Choice, result: Result) -> PlanRecord | None:
    if not isinstance(result, BaseException):
        return result
    if isinstance(result, OSError | ImportError | MemoryError | NotOnThisCard):
        raise result
    cause = summary(result)
    if isinstance(result, BrokenProcessPool):
        cause = f"A worker crashed. {crash_remedy()}"
    raise BuildFailed(f"No plan for {choice}. {cause}") from result


def _checked(context: BuildContext, choice: Choice) -> Choice:
    # The host may be rendering, so these timings only say roughly where the time goes until the tuner has run.
    timed = context.spec.environment.backend == backends.TENSORRT or starts_on_inductor(context.spec)
    compiled = choice.tactic not in (PYTORCH, IN_PARTS)
    usual = choice.exact or context.spec.traced
    if choice.rejected or not (compiled or (timed and usual and choice.tactic == PYTORCH)):
        return choice
    tester, tactic = PartTester(context, choice), TACTICS[choice.tactic]
    runner = tester.runner(tactic, choice.plan)
    if compiled:
        verdict = tester.check(runner, tactic)
        if not verdict.passed:
            remedy = " Try the 'torch' backend." * (tactic.build is not None)
            raise BuildFailed(f"The plan for {choice} gave {verdict}.{remedy}")
        choice = replace(choice, error=verdict.error)
        tester.meet_other_lengths(tactic)
    return replace(choice, timings={choice.tactic: race([tester.timer(runner)])[0][0]}) if timed else choice
