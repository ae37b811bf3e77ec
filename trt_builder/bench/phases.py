"""What is measured at the first start, with an empty store, and after a restart."""

import statistics
from pathlib import Path
from typing import Any

import torch

from ..accuracy import relative_error
from ..build.jobs import JOBS, Job
from ..build.request import TUNE
from ..hosts.comfyui import checkpoints, running, sampling
from ..hosts.comfyui.obstacles import KEY
from ..runtime.graphs import give_back_memory
from . import options as names
from .meters import largest_child_ram, matmul_tflops, peak_of, vram_in_use
from .options import Options
from .workload import Workload, measuring, say

Result = dict[str, Any]

_HOLD = object()
_BUILD_INPUTS: dict[str, dict[str, Any]] = {
    names.OURS: {},
    names.OURS_WHOLE: {"whole_blocks": True},
    names.OURS_TORCH: {"backend": "torch"},
}


def run_phase(phase: str, options: Options, folder: Path, nodes: dict[str, Any]) -> Result:
    # The host counts as busy, so that no tuner starts until it is asked for.
    running.sampling.add(_HOLD)
    with torch.inference_mode():
        return {"first_start": first_start, "restart": restart}[phase](Workload(options, folder, nodes))


def first_start(work: Workload) -> Result:
    say("writing a checkpoint with seeded weights")
    checkpoints.write_checkpoint(work.checkpoint, work.config, work.device)
    give_back_memory(work.device)
    with measuring("stock ComfyUI's first image"):
        stock = work.load()
        first = _first_image(work, stock)
    result = {"stock_first_step_s": first["first_step_s"], "stock_peak_vram_gib": first["peak_vram_gib"]}
    source = work.load()
    with measuring("the build"):
        result |= _first_build(work, source)
    models = {names.STOCK: stock} | {way: _prepare(work, way, source) for way in work.options.ways[1:]}
    with measuring("all ways in turn"):
        result |= _compare(work, models)
    engine = running.store().find(result["engine"])
    assert engine is not None
    return result | {
        "device": engine.spec.environment.device,
        "backend": engine.spec.environment.backend,
        "library": engine.spec.environment.library,
        "torch": str(torch.__version__),
        "plans": len(engine.plans),
        "engine_mb": round(engine.size / 1e6, 1),
        "tuner_speedup": engine.speedup,
    }


def restart(work: Workload) -> Result:
    model = work.load()
    engine = (work.checkpoint.parent / "engine").read_text(encoding="utf-8")
    with measuring("the first image after a restart"):
        started = work.now()
        model = work.accelerate(model, engine)
        loader_s = work.now() - started
        accelerator, calls = model.get_attachment(KEY), []
        run = accelerator.run

        def timed_run(call: Any) -> Any:
            accelerator.run = run
            before = work.now()
            output = run(call)
            calls.append(work.now() - before)
            return output

        accelerator.run = timed_run
        first = _first_image(work, model)
    return {
        "engine_ready_s": round(loader_s + calls[0], 2),
        "loader_node_s": round(loader_s, 2),
        "restart_first_step_s": round(loader_s + first["first_step_s"], 2),
        "peak_vram_gib": first["peak_vram_gib"],
    }


def _first_image(work: Workload, model: Any) -> Result:
    before, started, steps = vram_in_use(work.device), work.now(), []
    with peak_of(lambda: vram_in_use(work.device), 0.002) as peak:
        work.sample(model, on_step=lambda step: steps.append(work.now()))
    vram = peak.gib_above(before) if work.device.type == "cuda" else None
    return {"first_step_s": round(steps[0] - started, 2), "peak_vram_gib": vram}


def _first_build(work: Workload, model: Any) -> Result:
    before, started, steps = vram_in_use(work.device), work.now(), []
    with peak_of(lambda: vram_in_use(work.device), 0.05) as vram, peak_of(largest_child_ram, 0.5) as ram:
        engine = work.build(model)
    built = work.now()
    work.sample(work.accelerate(model, engine), 2, lambda step: steps.append(work.now()))
    (work.checkpoint.parent / "engine").write_text(engine, encoding="utf-8")
    return {
        "engine": engine,
        "build_s": round(built - started, 1),
        "first_step_s": round(steps[0] - started, 1),
        "build_ram_gib": ram.gib_above(),
        "build_vram_gib": vram.gib_above(before),
    }


def _prepare(work: Workload, way: str, source: Any) -> Any:
    """Each way gets a network of its own, so that taking turns costs none of them anything."""
    say(f"preparing {way}")
    model = source if way == names.OURS else work.load()
    if way == names.COMPILE_NODE:
        model = sampling.with_compile_node(model)
    elif way in (names.EAGER_GRAPH, names.COMPILE_GRAPH):
        model = sampling.in_cuda_graph(model, compiled=way == names.COMPILE_GRAPH)
    else:
        engine = work.build(model, **_BUILD_INPUTS[way])
        if work.options.tune:
            _tune(engine)
        model = work.accelerate(model, engine)
    work.sample(model, 2)
    return model


def _tune(engine: str) -> None:
    stages = [""]

    def report(job: Job) -> None:
        stage = job.stage.partition(" ")[0]
        if stage != stages[-1]:
            stages.append(stage)
            say(f"tuner: {stage}")

    running.sampling.discard(_HOLD)
    for job in JOBS.all():
        if job.task == TUNE and job.name == engine:
            job.wait(report)
    running.sampling.add(_HOLD)
    say("tuner: done")


def _compare(work: Workload, models: dict[str, Any]) -> Result:
    times: dict[str, list[float]] = {way: [] for way in models}
    latents = {}
    for _ in range(work.options.rounds):
        for way, model in models.items():
            work.sample(model, 2)  # On a small card, the last way has pushed this one out.
            started = work.now()
            latents[way] = work.sample(model)
            times[way].append((work.now() - started) * 1000)
    ways = {way: _row(work, models[way], times[way], latents[way], latents[names.STOCK]) for way in models}
    ours = ways[names.OURS]
    call_ms, tflop = _network_call(work, models[names.OURS])
    rate = matmul_tflops(work.device)
    baselines = [way for way in ways if not way.startswith(names.OURS)]
    return {
        "ways": ways,
        **{f"speedup_vs_{way}": round(ways[way]["image_ms"] / ours["image_ms"], 3) for way in baselines},
        "latent_error": ours["latent_error"],
        "network_call_ms": round(call_ms, 3),
        "step_overhead": round(ours["step_ms"] / call_ms - 1, 3),
        "call_tflop": round(tflop, 3),
        "matmul_tflops": round(rate, 1),
        "share_of_arithmetic_limit": round(tflop / rate / (call_ms / 1000), 3),
    }


def _row(work: Workload, model: Any, times: list[float], latent: torch.Tensor, stock: torch.Tensor) -> Result:
    median = statistics.median(times)
    row = {
        "image_ms": round(median, 1),
        "min_ms": round(min(times), 1),
        "max_ms": round(max(times), 1),
        "step_ms": round(median / work.options.steps, 3),
        "latent_error": relative_error(latent, stock),
    }
    if accelerator := model.get_attachment(KEY):
        report = accelerator.report
        row |= {"tensorrt_share": round(report.tensorrt_share, 3), "plan_runs": report.plan_runs}
        row |= {"engine_calls": report.engines.total(), "graph_replays": report.replays}
    return row


def _network_call(work: Workload, model: Any) -> tuple[float, float]:
    """The time of one call with no sampler around it, and its arithmetic in TFLOP."""
    from torch.utils.flop_counter import FlopCounterMode

    accelerator, calls = model.get_attachment(KEY), []
    run = accelerator.run
    accelerator.run = lambda call: (calls.append(call), run(call))[1]  # type: ignore[func-returns-value]
    work.sample(model, 2)
    del accelerator.run
    with accelerator.image():
        run(calls[-1])
        started = work.now()
        for _ in range(work.options.steps):
            run(calls[-1])
        call_ms = (work.now() - started) * 1000 / work.options.steps
    with FlopCounterMode(display=False) as counter:
        calls[-1].in_pytorch()
    return call_ms, counter.get_total_flops() / 1e12
