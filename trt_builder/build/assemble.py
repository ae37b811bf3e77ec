"""The first build of an engine: a checked plan for every part, and no time spent on alternatives."""

import time
from dataclasses import replace

from .. import backends
from ..backends.attention import attention_ways
from ..errors import BuildFailed
from ..runtime.engine import Engine
from ..store import Manifest
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice
from .blocks import check_blocks
from .link import Link
from .plans import MadePlan, Plans, finished
from .site import Site
from .trial import Trial


def assemble(site: Site, link: Link) -> Manifest:
    plans = Plans(site)
    drafts = site.survey.choices(site.spec)
    if site.spec.whole_blocks:
        whole = {choice.kind for choice in drafts if choice.way == IN_PARTS}
        drafts = [c for c in drafts if c.way == IN_PARTS or not c.exact or c.kind not in whole]
    orders = [plans.on_backend(choice) if _gets_a_plan(site, choice) else None for choice in drafts]
    choices, made = [], {}
    for index, (choice, order) in enumerate(zip(drafts, orders, strict=True)):
        link.progress(f"part {index + 1} of {len(drafts)}", 0.1 + 0.8 * index / len(drafts))
        plan = finished(order, choice) if order else None
        choices.append(_accept(site, choice, plan))
        if plan:
            made[plan.key] = plan.loaded
        site.free_memory()
    link.progress("comparing with the host's blocks", 0.9)
    error = check_blocks(site, Engine(choices, lambda way, record: made[record.key]))
    return Manifest(site.spec, tuple(choices), tuple(sorted(site.exporters.graphs)), error, time.time())


def _gets_a_plan(site: Site, choice: Choice) -> bool:
    if site.spec.environment.backend == backends.TORCH or choice.part == ATTENTION:
        return False
    return site.spec.whole_blocks or choice.way != IN_PARTS


def _accept(site: Site, choice: Choice, plan: MadePlan | None) -> Choice:
    backend = site.spec.environment.backend
    if plan is None and (choice.way == IN_PARTS or backend != backends.TENSORRT):
        return choice
    trial = Trial(site, choice, choice.usual)
    if plan is None:
        way = trial.with_attention(attention_ways(site.host)[PYTORCH])
    else:
        way = trial.on_plan(plan.loaded)
        verdict = trial.check(way)
        if not verdict.passed:
            raise BuildFailed(f"The plan for {choice.part} of {choice.block} gave {verdict}. Try the 'torch' backend.")
        choice = replace(choice, way=backend, plan=plan.record(site), error=verdict.error)
    # The host may be rendering, so this only says roughly where the time goes until the tuner has run.
    return replace(choice, timings={choice.way: trial.time(way)}) if backend == backends.TENSORRT else choice
