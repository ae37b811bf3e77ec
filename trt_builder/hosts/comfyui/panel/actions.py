"""What the sidebar's panel shows and does. Jobs and engines are known by their ids, never by paths."""

from dataclasses import asdict
from typing import Any

from ....core.errors import NoSuchJob
from ....service import orders
from ....service.bug_report import bug_report
from ....service.jobs import FAILED, JOBS, Job
from ....service.listing import problem_of, speed_of
from ....store import Spec, Store, Summary
from ....store.manifest import NEEDS_REBUILD, vram_cost
from .. import private_api, running
from ..switch import setting
from . import benchmark, node_texts, runs
from .between_prompts import between_prompts
from .node_states import STATES
from .passes import Measurement, Passes

JOB_EVENT = "trt_builder.job_ended"
_LOG_LINES = 20
_KINDS = {"engine": "on the engine", "call_outs": "between its parts", "pytorch": "in PyTorch"}


def status() -> dict[str, Any]:
    texts = node_texts.texts()
    latest = {node: texts[workflow][node] for workflow, node in list(STATES) if node in texts.get(workflow, ())}
    jobs = list(map(job_row, JOBS.shown(running.store())))
    run = _last_run()
    image = next((row for row in reversed(run["networks"] if run else []) if row["is_sampled"]), None)
    last = {"last_image": image, "last_run": run}
    return {"nodes": latest, "workflows": texts, "jobs": jobs, "switch": setting.state()} | last


def job_row(job: Job) -> dict[str, Any]:
    facts = {"id": job.id, "task": job.task, "engine": job.name, "state": job.state, "stage": job.stage}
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
    rows = [_engine_row(store, engine) for engine in sorted(engines, key=lambda engine: -engine.written)]
    for name, problem in unreadable.items():
        spec = store.spec_of(name)
        rows.append({"id": name, "problem": problem, "can_rebuild": bool(spec and spec.architecture.host == "comfyui")})
    return rows


def check() -> dict[str, Any]:
    from ....service.doctor import verdict

    return {"verdict": verdict(findings := _findings()), "findings": list(map(asdict, findings))}


def measure() -> dict[str, Any]:
    return _benchmark_row(between_prompts(benchmark.run))


def report() -> dict[str, str]:
    from ....service.doctor import verdict

    store, run, findings = running.store(), _last_run(), _findings()
    sections: dict[str, Any] = {"Set-up": [verdict(findings), *findings]}
    if run:
        stages = ", ".join(f"{stage} {each:.2f} s" for stage, each in run["seconds"].items())
        sections["Last run"] = filter(None, [run["headline"], stages, *run["messages"]])
    for at, row in enumerate(run["networks"] if run else (), 1):
        seconds = ", ".join(f"{each:.2f} s {_KINDS[kind]}" for kind, each in row["seconds"].items())
        measured = row["measured"] and row["measured"]["text"]
        lines = row["headline"], row["in_the_way"], seconds, row["details"], measured
        sections[f"Network {at}, {row['model']}"] = filter(None, lines)
    if said := [state.message for state in list(STATES.values()) if state.message and state.took_part]:
        sections["Nodes"] = dict.fromkeys(said)
    facts = ((x["id"], x.get("ranges"), x.get("speed"), x["problem"] or "usable") for x in engine_rows())
    sections["Engines"] = ["; ".join(filter(None, each)) for each in facts] or ["There are none."]
    for job in (job for job in JOBS.of(store) if job.state == FAILED):
        sections[f"{job.action} failed"] = [job.error, *job.output.splitlines()[-_LOG_LINES:]]
    return {"text": bug_report(sections, store)}


def delete(engine_id: str) -> None:
    JOBS.cancel(running.store(), engine_id)
    running.store().remove(engine_id)


def rebuild(engine_id: str) -> Job:
    store = running.store()
    return orders.rebuild(
        store, engine_id, "comfyui", running.host(), _device(orders.spec_to_rebuild(store, engine_id))
    )


def tune(engine_id: str) -> Job:
    store = running.store()
    device = _device(orders.spec_to_rebuild(store, engine_id))
    return orders.tune_now(store, engine_id, "comfyui", running.host(), device)


def _last_run() -> dict[str, Any] | None:
    if (run := runs.last()) is None:
        return None
    facts = {"seconds": run.seconds, "ran_on": run.ran_on, "speedup": run.speedup, "saved": run.saved}
    networks = [{"id": at} | _network_row(passes) for at, passes in enumerate(run.passes.values())]
    return facts | {"headline": node_texts.run_headline(run), "messages": run.messages, "networks": networks}


def _network_row(passes: Passes) -> dict[str, Any]:
    measured = next((each.measurement for each in reversed(passes.all) if each.measurement), None)
    return {
        "model": passes.label,
        "headline": node_texts.share(passes),
        "in_the_way": node_texts.in_the_way(passes),
        "details": str(passes.report),
        "seconds": passes.seconds,
        "is_sampled": any(each.work for each in passes.all),
        "can_measure": passes.can_be_measured,
        "measured": measured and _benchmark_row(measured),
    }


def _benchmark_row(result: Measurement) -> dict[str, Any]:
    error = f"{result.error:.2%}" if result.error >= 0.0001 else "under 0.01%"
    text = f"A step takes {result.engine_ms:,.0f} ms on the engine and {result.pytorch_ms:,.0f} ms in PyTorch"
    text += f": {result.speedup:.2f}x the speed. The results differ by {error}."
    times = {"pytorch_ms": result.pytorch_ms, "engine_ms": result.engine_ms}
    return times | {"error": min(result.error, 1e9), "speedup": result.speedup, "text": text}


def _findings() -> list[Any]:
    from comfy import model_management

    from ....service.doctor import examine

    return [*examine(running.store(), model_management.get_torch_device()), private_api.finding()]


def _engine_row(store: Store, engine: Summary) -> dict[str, Any]:
    spec, ours = engine.spec, engine.spec.architecture.host == "comfyui"
    return {
        "id": engine.name,
        "architecture": str(spec.architecture),
        "ranges": spec.coverage,
        "bytes": engine.size,
        "speedup": engine.speedup,
        "speed": speed_of(engine.speedup),
        "error": engine.error,
        "note": NEEDS_REBUILD if engine.is_outdated else cost.sentence if (cost := vram_cost(engine)) else "",
        "needs_rebuild": engine.is_outdated,
        "problem": problem_of(store, engine, _device(spec)) if ours else f"It is for {spec.architecture.host}.",
        "can_rebuild": ours,
        "can_tune": not orders.why_not_tunable(spec, "comfyui", _device(spec)),
        "in_loader": running.is_for_a_unet(engine),
    }


def _device(spec: Spec) -> Any:
    from comfy import model_management

    return model_management.vae_device() if spec.architecture.is_vae else model_management.get_torch_device()
