"""What a node shows, as of now: how it went, and then at most one thing that is in the way."""

import statistics
from collections.abc import Iterator

from ....compiler.process.request import BUILD, TUNE
from ....core.reasons import Code
from ....service.jobs import CANCELLED, FAILED, JOBS, RUNNING, Job, readiness
from .. import running
from . import benchmark
from .node_states import STATES, Image, NodeState, lacks_its_engine

_NO_GAIN, _SLOW_START = (0.97, 1.05), 0.2
_BUILD_IS_COMING = {Code.BEING_BUILT, Code.BUILD_QUEUED}
_PRESSING = {Code.LEFT_OUT, Code.OUT_OF_MEMORY, Code.OVERFLOW, Code.HOPPER_FAULT}
_PRESSING |= {Code.OTHER_CONTROLNET}


def text_of(node_id: str) -> str:
    """Return a node's text in the workflow that ran it last."""
    return next((_text(state) for (_, node), state in reversed(list(STATES.items())) if node == node_id), "")


def texts() -> dict[str, dict[str, str]]:
    """Return all texts, by workflow and node."""
    found: dict[str, dict[str, str]] = {}
    for (workflow, node), state in list(STATES.items()):
        found.setdefault(workflow, {})[node] = _text(state)
    return found


def split_of(image: Image) -> dict[str, float]:
    """Return the seconds in the network, by kind."""
    from ....cuda.timeline import KINDS

    calls = image.timeline.seconds()
    return {kind: sum(call[kind] for call in calls) for kind in KINDS}


def headline(image: Image) -> str:
    if not image.report.engines:
        return "Ran in PyTorch"
    split = split_of(image)
    total = sum(split.values()) or 1e-9
    share = f"{split['engine'] / total:.0%} on the engine"
    if (without := _seconds_without_us(image, split)) is None:
        return share
    if (speedup := without / total) >= _NO_GAIN[1]:
        return f"{speedup:.1f}x faster · {share} · saved {without - total:.{1 if without - total >= 0.1 else 2}f} s"
    return f"{'As fast as PyTorch' if speedup >= _NO_GAIN[0] else f'Took {1 / speedup:.1f}x as long'} · {share}"


def _seconds_without_us(image: Image, split: dict[str, float]) -> float | None:
    """Estimate stock's time, by the benchmark or else by the tuner. The median leaves out a first step's costs."""
    calls = image.timeline.seconds()
    if measured := benchmark.RESULTS.get(image.key):
        return measured.speedup * len(calls) * statistics.median(call.total() for call in calls)
    if not image.report.speedups:
        return None
    on_engine = len(calls) * statistics.median(call["engine"] for call in calls)
    return sum(split.values()) - split["engine"] + on_engine * min(image.report.speedups.values())


def _text(state: NodeState) -> str:
    if state.builds and state.engine:
        return f"{_engine_text(state.engine)}\n{state.advice}".strip()
    if state.message:
        return state.message
    first = headline(state.image) if state.image else "Nothing has run yet."
    return f"{first}\n{next(_in_the_way(state), '')}".strip()


def _engine_text(name: str) -> str:
    store, again = running.store(), "Run the workflow to build it again."
    jobs = {job.task: job for job in JOBS.of(store) if job.name == name}
    build, tuning = jobs.get(BUILD), jobs.get(TUNE)
    if build and build.is_pending:
        return str(build)
    if engine := store.find_intact(name):
        return f"{readiness(engine)} {_tuning(tuning)}".strip()
    if build and build.state in (FAILED, CANCELLED):
        return f"{build} {again}"
    return f"{name} {'is damaged' if name in store.names() else 'has been deleted'}. {again}"


def _in_the_way(state: NodeState) -> Iterator[str]:
    """Yield what keeps a node from its best speed, the most pressing first."""
    if lacks_its_engine(state):
        yield f"Engine {state.engine} has been deleted. Set engine to 'auto', or pick another."
    if (image := state.image) is None:
        return
    store, report = running.store(), image.report
    reasons = {reason.sentence: reason.codes for reason in (*report.fallbacks, *report.remarks)}
    reasons |= {
        f"ControlNet: {x.sentence}": x.codes for own in report.controlnets for x in (*own.fallbacks, *own.remarks)
    }
    jobs = [job for job in JOBS.of(store) if job.request.spec.architecture.id == image.architecture.id]
    if any(codes & _BUILD_IS_COMING for codes in reasons.values()):
        yield _after_an_order([job for job in jobs if job.task == BUILD and job.was_pending_at(image.started)])
    if any(not store.find_intact(name) for name in report.engines):
        yield "Its engine has since been deleted or damaged. Run the workflow to get a new one."
    yield from report.pytorch
    yield from (text for text, codes in reasons.items() if codes & _PRESSING)
    yield from filter(None, (_tuning(job) for job in jobs if job.task == TUNE and job.name in report.engines))
    yield from reasons
    yield from (
        report.said_of(why) for why in report.eager_work if why.code not in (Code.MEASURED_FASTER, Code.NOT_TUNED)
    )
    if report.streamed:
        yield "The model does not fit on the card, which slows it. A file in 8 bits may fit."
    if (measured := benchmark.RESULTS.get(image.key)) and measured.speedup < _NO_GAIN[0]:
        yield "On this card, PyTorch is faster for this model. Bypass this node."
    yield from filter(None, [state.advice])
    calls = [call.total() for call in image.timeline.seconds()]
    if report.engines and calls[0] - statistics.median(calls) > _SLOW_START * sum(calls):
        yield "This image also had to load the model and the engine. The next ones are faster."


def _after_an_order(builds: list[Job]) -> str:
    for job in builds:
        if job.is_pending:
            progress = f" ({job.progress:.0%})" * (job.state == RUNNING)
            return f"An engine is being built in the background{progress}. Keep working: later images use it."
    for job in builds:
        if job.state == FAILED:
            return f"The engine could not be built. {job.error}"
    if any(running.store().find_intact(job.name) for job in builds):
        return "The engine is ready. The next image uses it."
    return "It has no engine for this image now. The next image orders one."


def _tuning(job: Job | None) -> str:
    if job is None or not job.is_pending:
        return ""
    when = f"is being tuned ({job.progress:.0%})" if job.state == RUNNING else "will be tuned when ComfyUI is idle"
    return f"The engine {when}, which makes it faster."
