"""What the sidebar's panel shows and does. Jobs and engines are known by their ids, never by paths."""

from dataclasses import replace
from typing import Any

from ... import backends
from ...backends.fused import check_precision
from ...build.jobs import CANCELLED, JOBS, QUEUED, Job
from ...build.request import Request
from ...errors import BackendUnavailable, NoEngineFits, NoSuchJob
from ...store import Manifest
from . import running

JOB_EVENT = "trt_builder.job_ended"


def job_row(job: Job) -> dict[str, Any]:
    state = CANCELLED if job.state == QUEUED and not job.is_pending else job.state
    facts = {"id": job.id, "task": job.task, "engine": job.name, "state": state, "stage": job.stage}
    return facts | {"progress": job.progress, "text": str(job)}


def announce(job: Job) -> None:
    if server := running.server():
        server.send_sync(JOB_EVENT, job_row(job))


def find_job(job_id: str) -> Job:
    job = next((job for job in JOBS.all() if job.id == job_id), None)
    if job is None:
        raise NoSuchJob("There is no such job. It may be from before ComfyUI was restarted.")
    return job


def engine_rows() -> list[dict[str, Any]]:
    engines, unreadable = running.store().scan()
    rows = [_engine_row(engine) for engine in sorted(engines, key=lambda engine: -engine.written)]
    return rows + [{"id": name, "problem": problem, "can_rebuild": False} for name, problem in unreadable.items()]


def delete(engine_id: str) -> None:
    JOBS.cancel(running.store(), engine_id)
    running.store().remove(engine_id)


def rebuild(engine_id: str) -> Job:
    """Build it anew, for this machine. The engine stays in use until the new one is stored."""
    store, host = running.store(), running.host()
    engine = store.find(engine_id)
    if engine is None or engine.spec.architecture.host != "comfyui":
        raise NoEngineFits(f"There is no engine of ComfyUI's named {engine_id!r}. Build one with Build TRT Engine.")
    spec, device = engine.spec, _device(engine)
    check_precision(spec.precision, device, spec.architecture.dtype)
    try:
        environment = backends.environment(spec.environment.backend, device, spec.architecture.dtype)
    except BackendUnavailable:
        environment = backends.environment(backends.AUTO, device, spec.architecture.dtype)
    request = Request.of(replace(spec, environment=environment), store, host, device)
    return JOBS.build(replace(request, again=True), host)


def _engine_row(engine: Manifest) -> dict[str, Any]:
    spec, ours = engine.spec, engine.spec.architecture.host == "comfyui"
    unet = spec.architecture.family != "ldm-vae"
    return {
        "id": engine.name,
        "architecture": str(spec.architecture),
        "ranges": str(spec.profile) if unet else f"{spec.profile.width} x {spec.profile.height} px",
        "bytes": engine.size,
        "speedup": engine.speedup,
        "error": engine.error,
        "note": engine.fp8_cost,
        "problem": backends.mismatch(spec, _device(engine)) if ours else f"It is for {spec.architecture.host}.",
        "can_rebuild": ours,
        "in_loader": running.is_for_a_unet(engine),
    }


def _device(engine: Manifest) -> Any:
    from comfy import model_management

    return model_management.get_torch_device() if running.is_for_a_unet(engine) else model_management.vae_device()
