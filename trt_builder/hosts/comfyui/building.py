"""Building an engine for a MODEL."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import backends
from ...core.errors import BadProfile
from ...core.host import Architecture
from ...core.precisions import DEFAULT_PRECISION
from ...core.profiles import CallShape, Profile
from ...service.jobs import Job
from ...service.orders import Target
from . import running
from .block_calls import usual_call
from .describe import describe
from .describe_blocks import family_of, require_stored_at
from .status import passing_through

NO_ENGINE = "No engine is built."
_BAR_STEPS = 100

# By architecture and node.
_put_off: dict[str, dict[str | None, Callable[[CallShape], Job]]] = {}


def target(patcher: Any) -> Target:
    architecture = describe(patcher)
    usual = functools.partial(usual_call, architecture) if family_of(architecture) else None
    return Target(architecture, running.host(), patcher.load_device, running.store(), usual)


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
    """Reads only the model's configuration, so the model is neither loaded nor changed.

    None for a model that no family describes: its build starts at its next call through a loader.
    """
    wanted = target(patcher)
    without_tensorrt = backend == backends.AUTO and patcher.load_device.type == "cuda" and backends.tensorrt_problem()

    def build(call: CallShape | None) -> Job:
        job = wanted.build(profile, backend, precision, whole_blocks, call)
        job.listen(node_id, lambda job: running.show(node_id, f"{job} {without_tensorrt or ''}".strip()))
        if wait:
            wait_for(job)
        return job

    def build_like(real: CallShape) -> Job:
        usual = profile.usual_call
        batch = real.batch if usual.batch == 2 * real.batch else usual.batch
        return build(replace(usual, batch=batch, tokens=real.tokens, extras=real.extras))

    require_stored_at(precision, wanted.architecture)
    family = family_of(wanted.architecture)
    if family is None and reference_images:
        raise BadProfile(f"{wanted.architecture.label} takes no reference images. Leave reference_images at 0.")
    if family is None or family.example:
        return build(usual_call(wanted.architecture, profile, reference_images) if family else None)
    wanted.request(profile, backend, precision, whole_blocks, profile.usual_call)  # Mistakes show now.
    _put_off.setdefault(wanted.architecture.id, {})[node_id] = build_like
    running.show(node_id, f"The blocks of {wanted.architecture.label} are found from its next image. Connect a loader.")
    return None


def start_put_off(architecture: Architecture, real: CallShape) -> bool:
    """Whether any build was waiting for a real call."""
    waiting = _put_off.pop(architecture.id, {})
    for node_id, build in waiting.items():
        with passing_through(node_id, NO_ENGINE):
            build(real)
    return bool(waiting)


def wait_for(job: Job) -> None:
    """With a progress bar. ComfyUI's Cancel ends the job."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(_BAR_STEPS)

    def poll(job: Job) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if (done := int(job.progress * _BAR_STEPS)) != bar.current:
            bar.update_absolute(done)

    job.wait(poll)
    bar.update_absolute(_BAR_STEPS)
