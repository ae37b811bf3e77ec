"""What a node, the panel and the console say, as of now: how it went, and then at most one thing that is in the way."""

import logging
from collections.abc import Iterator

from ....compiler.process.request import BUILD, TUNE
from ....core.reasons import Code, Reason
from ....service.jobs import CANCELLED, DONE, FAILED, JOBS, RUNNING, Job, readiness
from .. import running
from .node_states import STATES, NodeState, lacks_its_engine
from .passes import Passes, saved_by
from .runs import Run

_NO_GAIN = 0.97, 1.05
_ORDERS = {Code.BEING_BUILT, Code.BUILD_FAILED}
_PRESSING = {Code.LEFT_OUT, Code.OUT_OF_MEMORY, Code.OVERFLOW, Code.HOPPER_FAULT}
_PRESSING |= {Code.OTHER_CONTROLNET}
_RETRY = "To try again, press Retry in the TensorRT tab, under Finished jobs."

log = logging.getLogger(__name__)


def text_of(node_id: str) -> str:
    """Return a node's text in the workflow that ran it last."""
    return next((_text(key[0], state) for key, state in reversed(list(STATES.items())) if key[1] == node_id), "")


def texts() -> dict[str, dict[str, str]]:
    """Return all texts, by workflow and node."""
    found: dict[str, dict[str, str]] = {}
    for (workflow, node), state in list(STATES.items()):
        found.setdefault(workflow, {})[node] = _text(workflow, state)
    return found


def log_run(run: Run) -> None:
    """Write the console's one line for a run that had a loader."""
    said = [f"{each.label}: {share(each)}. {in_the_way(each)}".strip() for each in run.passes.values()]
    if said:
        log.info("TRT Builder: %s. %s", run_headline(run), " ".join(said).replace("\n", " "))


def run_headline(run: Run) -> str:
    if not run.seconds:
        return "The run failed or was cancelled"
    return " · ".join(filter(None, (f"{sum(run.seconds.values()):.2f} s from Run to the result", _gain(run))))


def headline(passes: Passes) -> str:
    if (saved := saved_by(passes.all)) is None or not (gain := _gain(passes.run)):
        return share(passes)
    amount = f" · saved {saved:.{1 if saved >= 0.1 else 2}f} s" if saved >= 0.01 and gain.endswith("faster") else ""
    return f"Whole run {gain} · {share(passes)}{amount}"


def in_the_way(passes: Passes) -> str:
    return next(filter(None, _in_the_way(passes)), "")


def _gain(run: Run) -> str:
    if (speedup := run.speedup) is None:
        return ""
    if speedup >= _NO_GAIN[1]:
        return f"{speedup:.1f}x faster"
    return "as fast as with PyTorch" if speedup >= _NO_GAIN[0] else f"took {1 / speedup:.2f}x as long"


def share(passes: Passes) -> str:
    missed, count = sum(not each.report.engines for each in passes.all), len(passes.all)
    if missed == count:
        return "Ran in PyTorch"
    seconds, most = passes.seconds, 0.99 if any(x.report.fallbacks or x.report.left_out for x in passes.all) else 1
    part = min(seconds["engine"] / (sum(seconds.values()) or 1e-9), most)
    return f"{part:.0%} on the engine" + f" · {missed} of {count} passes in PyTorch" * bool(missed)


def _text(workflow: str, state: NodeState) -> str:
    if state.builds and state.engine:
        return f"{_engine_text(state.engine, is_built_by_a_node=True)}\n{state.advice}".strip()
    if not state.took_part:
        return "The last run did not use this node."
    if state.message:
        return state.message
    first = headline(state.passes) if state.passes else "Nothing has run yet."
    if state.engine and lacks_its_engine(state):
        others = (other for (own, _), other in list(STATES.items()) if own == workflow and other.took_part)
        return f"{first}\n{_engine_text(state.engine, any(x.builds and x.engine == state.engine for x in others))}"
    return f"{first}\n{in_the_way(state.passes) if state.passes else ''}".strip()


def _engine_text(name: str, is_built_by_a_node: bool) -> str:
    store = running.store()
    remedy = "Run the workflow to build it again." if is_built_by_a_node else "Set engine to 'auto', or pick another."
    jobs = {job.task: job for job in JOBS.of(store) if job.name == name}
    build, tuning = jobs.get(BUILD), jobs.get(TUNE)
    if build and build.is_pending:
        return str(build)
    if engine := store.find_intact(name):
        return f"{readiness(engine)} {_tuning(tuning)}".strip()
    if build and build.state in (FAILED, CANCELLED):
        return f"{build} {remedy}"
    return f"Engine {name} {'is damaged' if name in store.names() else 'has been deleted'}. {remedy}"


def _in_the_way(passes: Passes) -> Iterator[str]:
    """Yield what keeps a loader from its best speed, the most pressing first."""
    jobs, report = JOBS.of(running.store()), passes.report
    own = (*report.fallbacks, *report.remarks)
    reasons = {reason.sentence: reason.codes for reason in own}
    reasons |= {
        f"ControlNet: {x.sentence}": x.codes for each in report.controlnets for x in (*each.fallbacks, *each.remarks)
    }
    parts = [part for each in (report, *report.controlnets) for part in each.reasons]
    if ordered := [part for part in parts if part.code in _ORDERS]:
        yield _after_an_order([job for job in jobs if job.task == BUILD and _is_named(job, ordered)], passes)
    if awaited := [part for part in parts if part.code is Code.BEING_TIMED]:
        yield from (_before_a_verdict(job) for job in jobs if job.task == TUNE and _is_named(job, awaited))
    if passes.has_lost_an_engine:
        yield f"Its engine has since been deleted or damaged. {_next_order(passes)}"
    yield from report.pytorch
    yield from (text for text, codes in reasons.items() if codes & _PRESSING)
    yield from (_tuning(job) for job in jobs if job.task == TUNE and job.name in report.engines)
    yield from reasons
    yield from (
        report.said_of(why) for why in report.eager_work if why.code not in (Code.MEASURED_FASTER, Code.NOT_TUNED)
    )
    if report.streamed:
        yield "The model does not fit on the card, which slows it. A file in 8 bits may fit."
    measured = [each.measurement for each in passes.all if each.measurement]
    if measured and all(each.speedup < _NO_GAIN[0] for each in measured):
        how = (
            "Bypass its loader." if passes.is_placed else "To leave it out, give it a TensorRT loader and bypass that."
        )
        yield f"On this card, PyTorch is faster for this model. {how}"
    yield passes.advice
    if any(each.started_slowly for each in passes.all):
        yield "Its first step was slow, as it is when the model or the engine has to be loaded."
    if measured and passes.run.saved is None:
        yield "The next run shows the gain that was measured."
    if not measured and passes.can_be_measured:
        yield "To see the gain, press Measure in the TensorRT tab."


def _is_named(job: Job, orders: list[Reason]) -> bool:
    return any(job.name in str(order.facts[0]) for order in orders)


def _after_an_order(builds: list[Job], passes: Passes) -> str:
    for job in builds:
        if job.is_pending:
            progress = f" ({job.progress:.0%})" * (job.state == RUNNING)
            return f"An engine is being built in the background{progress}. Keep working: later images use it."
    for job in builds:
        if job.has_failed:
            return f"The engine could not be built. {job.error} {_RETRY}"
    if builds and all(running.store().find_intact(job.name) for job in builds):
        return "The engine is ready. The next image uses it."
    return f"It has no engine for this image now. {_next_order(passes)}"


def _before_a_verdict(job: Job) -> str:
    ended = "The engine is tuned now." if job.state == DONE else "Press Tune now in the TensorRT tab."
    return f"Its engine is used once its tuning has shown that it is faster. {_tuning(job) or ended}"


def _next_order(passes: Passes) -> str:
    if passes.orders:
        return "The next image orders one."
    return "To get one, set when_no_engine_fits to 'build in background'."


def _tuning(job: Job | None) -> str:
    if job and job.has_failed:
        return f"The engine could not be tuned. {job.error} {_RETRY}"
    if job is None or not job.is_pending:
        return ""
    when = f"is being tuned ({job.progress:.0%})" if job.state == RUNNING else "will be tuned when ComfyUI is idle"
    return f"The engine {when}."
