"""Building an engine for a MODEL."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from .... import backends
from ....backends.triton_library import check_precision_for
from ....core.errors import BadProfile, BuildFailed
from ....core.overrides import replaced
from ....core.precisions import DEFAULT_PRECISION
from ....core.profiles import CallShape, Profile
from ....core.reasons import Code, Reason
from ....runtime.selection import EngineSelector, Order
from ....service.jobs import JOBS, Job
from ....service.orders import Target
from ....store import Manifest, Spec
from ....store.manifest import Example
from .. import running
from ..panel.node_states import state_of
from ..panel.status import passing_through
from ..prompt_graph import class_of
from ..weights import int8_copy
from .block_calls import usual_call
from .describe import describe
from .describe_blocks import family_of, require_stored_at

NO_ENGINE = Code.NOT_BUILT().sentence
_BAR_STEPS = 100

log = logging.getLogger(__name__)

# By architecture and node.
_asked_for: dict[str, dict[str | None, tuple[Spec, Order]]] = {}


def described(patcher: Any, precision: str = DEFAULT_PRECISION) -> tuple[Any, Target]:
    """Return the MODEL that runs at a precision, and its description, which all later steps are handed."""
    host = running.host()
    architecture = describe(patcher, host)
    if (model := int8_copy.at_precision(patcher, architecture, precision)) is not patcher:
        architecture = describe(model, host)
    check_precision_for(architecture, precision, model.load_device)
    require_stored_at(precision, architecture)
    usual = functools.partial(usual_call, architecture) if family_of(architecture) else None
    return model, Target(architecture, host, model.load_device, running.store(), usual)


def build_engine(
    patcher: Any,
    profile: Profile,
    backend: str,
    whole_blocks: bool,
    wait: bool,
    node_id: str | None = None,
    precision: str = DEFAULT_PRECISION,
    reference_images: int = 0,
) -> Job | None:
    """Order an engine. The model is not loaded or changed, but `int8` unloads it to make the loader's copy.

    None for a model that no family describes: its build starts at its next call through a loader.
    """
    wanted = described(patcher, precision)[1]
    state = state_of(node_id)
    state.advice = wanted.advice() * (backend == backends.AUTO)
    family = family_of(wanted.architecture)
    if family is None and reference_images:
        raise BadProfile(f"{wanted.architecture.label} takes no reference images. Leave reference_images at 0.")
    learns = family is not None and not family.example
    call = usual_call(wanted.architecture, profile, reference_images) if family and not learns else None
    request = wanted.request(profile, backend, precision, whole_blocks, call or profile.usual_call)
    if backends.has_hopper_fault(request.spec.environment):
        state.advice = f"{backends.HOPPER_FAULT} To use this engine, connect its name to the loader's engine input."
    if learns:  # Its usual call is a guess, so a stored engine's may be another.
        specs = (engine.spec for engine in wanted.store.summaries()[0])
        same = (spec for spec in specs if replace(spec, call=request.spec.call).name == request.spec.name)
        request = replace(request, spec=next(same, request.spec))

    def build(examples: Sequence[Example]) -> Job:
        job = JOBS.build(replace(request, examples=tuple(examples)), wanted.host)
        state.engine = job.name
        if wait:
            wait_for(job)
        return job

    def place(examples: Sequence[Example]) -> Reason | None:
        with passing_through(node_id, NO_ENGINE):
            job = build(examples)
            return Code.BEING_BUILT(job.name) if job.is_pending else None
        return Code.NOT_BUILT()

    if family:
        _asked_for.setdefault(wanted.architecture.id, {})[node_id] = request.spec, Order(place, wait)
    if not learns or ((stored := wanted.store.find_intact(request.spec.name)) and not stored.is_outdated):
        return build(())
    label = wanted.architecture.label
    state.message = f"Nothing is built yet. The blocks of {label} are found from its next image. Connect a loader."
    return None


def why_nothing_is_built(node_id: str | None) -> str:
    """Return a Build node's message, and log it. If building is all that the prompt does, raise it."""
    state = state_of(node_id)
    for _, _, prompt, _, outputs, *_ in running.prompts() if running.server() else ():
        if {class_of(prompt.get(output)) for output in outputs} == {class_of(prompt.get(node_id))}:
            state.has_raised = True
            raise BuildFailed(state.message)
    log.warning("TRT Builder: %s", state.message)
    return state.message


@contextmanager
def learning(selector: EngineSelector) -> Iterator[None]:
    """Wrap an image, whose calls are learnt by the engines that Build nodes have asked for.

    A loader that is to wait does so here for a UNet's engine. Traced blocks wait as they are called.
    """
    waiting, outer = _asked_for.get(selector.target.architecture.id, {}), selector.asked_for
    wanted, backend = selector.preferences.precision, selector.preferences.backend
    own = {
        node: (spec, order)
        for node, (spec, order) in waiting.items()
        if spec.precision == wanted and backend in (backends.AUTO, spec.environment.backend)
    }
    selector.asked_for = {spec.name: order for spec, order in own.values()}
    waits = selector.preferences.wait and not family_of(selector.target.architecture)
    try:
        with replaced(selector, choose=functools.partial(_once_built, selector)) if waits else nullcontext():
            yield
    finally:
        selector.asked_for = outer
    for node in own:
        waiting.pop(node, None)


def _once_built(selector: EngineSelector, call: CallShape) -> Manifest | Reason:
    """Choose an engine, after the build of one if none fits."""
    if isinstance(EngineSelector.choose(selector, call), Reason) and (name := selector.being_built(call)):
        for job in JOBS.pending(selector.target.store):
            if job.name == name:
                with suppress(BuildFailed):  # The next choice names the failure.
                    wait_for(job)
        selector.next_image()
    return EngineSelector.choose(selector, call)


def wait_for(job: Job) -> None:
    """Wait for a job with a progress bar. ComfyUI's Cancel ends the job."""
    import comfy.utils

    bar = comfy.utils.ProgressBar(_BAR_STEPS)

    def poll(job: Job) -> None:
        job.host.raise_if_cancelled()
        if (done := int(job.progress * _BAR_STEPS)) != bar.current:
            bar.update_absolute(done)

    job.wait(poll)
    bar.update_absolute(_BAR_STEPS)
