"""Building an engine for a MODEL."""

from typing import Any

from ... import backends
from ...backends.fused import check_precision
from ...build.jobs import JOBS, Job
from ...build.request import Request
from ...errors import BackendUnavailable
from ...profiles import Profile
from ...store import Spec
from ...store.manifest import DEFAULT_PRECISION
from . import running
from .describe import describe

_BAR_STEPS = 100


def build_engine(
    patcher: Any,
    profile: Profile,
    backend: str,
    whole_blocks: bool,
    wait: bool,
    node_id: str | None = None,
    precision: str = DEFAULT_PRECISION,
) -> Job:
    """Reads only the model's configuration, so the model is neither loaded nor changed."""
    architecture, device, host = describe(patcher), patcher.load_device, running.host()
    environment = backends.environment(backend, device, architecture.dtype)
    check_precision(precision, device, architecture.dtype)
    if whole_blocks and precision != DEFAULT_PRECISION:
        raise BackendUnavailable("FP8 runs outside TensorRT, so it cannot go with whole_blocks. Turn one of them off.")
    spec = Spec(architecture, profile, profile.usual_call, environment, whole_blocks, precision)
    job = JOBS.build(Request.of(spec, running.store(), host, device), host)
    without_tensorrt = backend == backends.AUTO and device.type == "cuda" and backends.tensorrt_problem()
    job.listen(node_id, lambda job: running.show(node_id, f"{job} {without_tensorrt or ''}".strip()))
    if wait:
        wait_for(job)
    return job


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
