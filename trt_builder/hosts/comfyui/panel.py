"""What the sidebar's panel shows and does. Jobs and engines are known by their ids, never by paths."""

from dataclasses import asdict
from typing import Any

from ... import backends
from ...core.errors import NoSuchJob
from ...service import orders
from ...service.jobs import CANCELLED, JOBS, QUEUED, Job
from ...store import Spec, Summary
from ...store.manifest import NEEDS_REBUILD, vram_cost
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
    store = running.store()
    engines, unreadable = store.summaries()
    rows = [_engine_row(engine) for engine in sorted(engines, key=lambda engine: -engine.written)]
    for name, problem in unreadable.items():
        spec = store.spec_of(name)
        rows.append({"id": name, "problem": problem, "can_rebuild": bool(spec and spec.architecture.host == "comfyui")})
    return rows


def check() -> dict[str, Any]:
    from comfy import model_management

    from ...service.doctor import examine

    return {"findings": list(map(asdict, examine(running.store(), model_management.get_torch_device())))}


def delete(engine_id: str) -> None:
    JOBS.cancel(running.store(), engine_id)
    running.store().remove(engine_id)


def rebuild(engine_id: str) -> Job:
    store = running.store()
    return orders.rebuild(
        store, engine_id, "comfyui", running.host(), _device(orders.spec_to_rebuild(store, engine_id))
    )


def _engine_row(engine: Summary) -> dict[str, Any]:
    spec, ours = engine.spec, engine.spec.architecture.host == "comfyui"
    unet = spec.architecture.family != "ldm-vae"
    return {
        "id": engine.name,
        "architecture": str(spec.architecture),
        "ranges": spec.coverage if unet else f"{spec.profile.width} x {spec.profile.height} px",
        "bytes": engine.size,
        "speedup": engine.speedup,
        "error": engine.error,
        "note": NEEDS_REBUILD if engine.is_outdated else vram_cost(engine),
        "problem": backends.mismatch(spec, _device(spec)) if ours else f"It is for {spec.architecture.host}.",
        "can_rebuild": ours,
        "in_loader": running.is_for_a_unet(engine),
    }


def _device(spec: Spec) -> Any:
    from comfy import model_management

    return (
        model_management.vae_device() if spec.architecture.family == "ldm-vae" else model_management.get_torch_device()
    )
