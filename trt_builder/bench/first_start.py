"""What is measured at the first start: the builds on an empty store, and then all ways in turn."""

from dataclasses import replace
from typing import Any

import torch

from ..backends.fused import check_precision
from ..core.errors import BackendUnavailable
from ..cuda.graphs import give_back_memory
from ..hosts.comfyui import checkpoints, running, sampling
from ..hosts.comfyui.describe import describe
from ..service.jobs import JOBS
from ..store.manifest import FP8
from . import options as names
from .compare import compare
from .meters import largest_child_ram, measuring, peak_of, say, vram_in_use
from .workflows import workflows
from .workload import Result, Workload

_BUILD_INPUTS: dict[str, dict[str, Any]] = {
    names.OURS: {},
    names.OURS_WHOLE: {"whole_blocks": True},
    names.OURS_TORCH: {"backend": "torch"},
    names.OURS_FP8: {"precision": FP8},
}


def first_start(work: Workload) -> Result:
    say("writing a checkpoint with seeded weights")
    checkpoints.write_checkpoint(work.checkpoint, work.config, work.device)
    give_back_memory(work.device)
    with measuring("stock ComfyUI's first image"):
        before, stock = vram_in_use(work.device), work.load()
        first = work.first_image(stock, before)
    result = {"stock_first_step_s": first["first_step_s"], "stock_peak_vram_gib": first["peak_vram_gib"]}
    source = work.load()
    with measuring("the build"):
        result |= _first_build(work, source)
        result["further_size_s"] = _further_size(work, source)
    skipped = _impossible_ways(work, source)
    ways = [way for way in work.options.ways[1:] if way not in skipped]
    models = {names.STOCK: stock} | {way: _prepare(work, way, source) for way in ways}
    with measuring("all ways in turn"):
        result |= compare(work, models)
    if work.options.workflows:
        result["workflows"] = workflows(work, stock, models[names.OURS], result["engine"])
    engine = running.store().find(result["engine"])
    assert engine is not None
    return result | {
        "skipped": skipped,
        "device": engine.spec.environment.device,
        "backend": engine.spec.environment.backend,
        "library": engine.spec.environment.library,
        "torch": str(torch.__version__),
        "plans": len(engine.plans),
        "engine_mb": round(engine.size / 1e6, 1),
        "tuner_speedup": engine.speedup,
    }


def _first_build(work: Workload, model: Any) -> Result:
    before, started, steps = vram_in_use(work.device), work.now(), []
    with peak_of(lambda: vram_in_use(work.device), 0.05) as vram, peak_of(largest_child_ram, 0.5) as ram:
        engine = work.build(model)
    built, fast = work.now(), work.accelerate(model, engine)
    work.sample(fast, 2, lambda step: steps.append(work.now()))
    work.engine_file.write_text(engine, encoding="utf-8")
    return {
        "engine": engine,
        "build_s": round(built - started, 1),
        "first_step_s": round(steps[0] - started, 1),
        "build_ram_gib": ram.gib_above(),
        "build_vram_gib": vram.gib_above(before),
        "untuned_image_ms": round(sorted(work.timed(lambda: work.sample(fast))[0] for _ in range(3))[1], 1),
    }


def _further_size(work: Workload, model: Any) -> float:
    wider = work.with_options(replace(work.options, width=work.options.width + 64))
    started, steps = work.now(), []
    engine = wider.build(model)
    wider.sample(wider.accelerate(model, engine), 2, lambda step: steps.append(work.now()))
    JOBS.cancel(running.store(), engine)
    running.store().remove(engine)
    return round(steps[0] - started, 1)


def _impossible_ways(work: Workload, model: Any) -> dict[str, str]:
    try:
        if names.OURS_FP8 in work.options.ways:
            check_precision(FP8, work.device, describe(model).dtype)
    except BackendUnavailable as error:
        return {names.OURS_FP8: str(error)}
    return {}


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
        work.tune(engine)
        model = work.accelerate(model, engine)
    work.sample(model, 2)
    return model
