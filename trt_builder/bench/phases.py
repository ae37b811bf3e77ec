"""The phases of the benchmark. Each runs in a process of its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backends.triton_library import check_precision
from ..core.errors import BackendUnavailable, summary
from ..cuda.graphs import give_back_memory
from ..hosts.comfyui import running
from ..hosts.comfyui.adapters.building import described
from ..hosts.comfyui.private_api import release
from ..runtime.preloading import wait_for_loads
from ..service.jobs import JOBS
from . import day, whole_wait
from . import options as names
from .compare import card_times, compare, on_a_smaller_card, step_figures, transformer_figures
from .faults import require_every_tactic
from .fixtures import comfyui_sampling
from .meters import children_ram, measuring, own_ram_gib, peak_of, say, vram_in_use
from .options import FIRST_START, Options
from .pixels import Decoders
from .stages import stage_figures
from .workflows import add_card_times, workflows
from .workload import Result, Workload

_BUILD_INPUTS: dict[str, dict[str, Any]] = {
    names.OURS: {},
    names.OURS_WHOLE: {"whole_blocks": True},
    names.OURS_TORCH: {"backend": "torch"},
    names.OURS_FP8: {"precision": "fp8"},
    names.OURS_INT8: {"precision": "int8"},
}


def run_phase(phase: str, options: Options, folder: Path, nodes: dict[str, Any]) -> Result:
    JOBS.tuning_is_held = True
    work = Workload(options, folder, nodes)
    with torch.inference_mode():
        if options.stage:
            return stage_figures(options, folder)
        if options.whole_wait:
            return whole_wait.run(work)
        if phase in names.DAYS:
            return day.run(work, phase)
        if phase == FIRST_START:
            return _first_start(work)
        return _stock(work) if phase == names.STOCK else _restart(work, phase)


def _first_start(work: Workload) -> Result:
    """Time the builds on an empty store, and then all ways in turn."""
    say("writing a checkpoint with seeded weights")
    work.write()
    give_back_memory(work.device)
    stock, source = work.load(), work.load_for_another_way()
    with measuring("the build"):
        result = _first_build(work, source)
        result |= {"further_size_s": _further_size(work, source)} if work.is_unet else {}
    skipped = _impossible_ways(work, source)
    ways = [way for way in work.options.ways[1:] if way not in skipped]
    work.tune(result["engine"], wait=False)  # It compiles while the baselines do.
    models = {names.STOCK: stock}
    for way in sorted(ways, key=lambda way: way in _BUILD_INPUTS):
        try:
            models |= _prepare(work, way, source, result["engine"] if way == names.OURS else None)
        except RuntimeError as error:
            if way != names.COMPILE_NODE:
                raise
            skipped[way] = f"ComfyUI fails with it. {summary(error)}"
    require_every_tactic()
    with measuring("all ways in turn"):
        result |= compare(work, models)
        result |= step_figures(work, models[names.OURS]) if work.is_unet else transformer_figures(work, models)
    if work.is_unet:
        result["step_overhead"] = round(result["ways"][names.OURS]["step_ms"] / result["network_call_ms"] - 1, 3)
    result |= {"workflows": workflows(work, models)} if work.options.workflows else {}
    decoders = Decoders(work, work.video_or_image(stock, 2)) if work.options.pixels else None
    result |= decoders.figures(models) if decoders else {}
    with measuring("the card's own time"):  # The profiler slows all later launches.
        for way, times in card_times(work, models).items():
            result["ways"][way] |= times
        for way, times in decoders.card_times().items() if decoders else ():
            result["decode"]["ways"][way] |= times
        add_card_times(work, models, result.get("workflows", {}))
    require_every_tactic()
    engine = running.store().open(result["engine"])
    environment = engine.spec.environment
    facts = {"device": environment.device, "backend": environment.backend, "library": environment.library}
    facts |= {"torch": str(torch.__version__), "comfyui": release()}
    sizes = {"plans": len(engine.plans), "engine_mb": round(engine.size / 1e6, 1), "tuner_speedup": engine.speedup}
    return result | facts | sizes | {"skipped": skipped}


def _restart(work: Workload, way: str) -> Result:
    """Time a way's first image in a new process, with the engines in the store."""
    engines = work.engines()
    with measuring("the first image after a restart"):
        before, stock = vram_in_use(work.device), work.load()
        loader_ms, model = work.timed(lambda: work.accelerate(stock, engines[way]))
        ahead_ms = work.timed(wait_for_loads)[0]
        with work.first_call(model) as calls:
            first = work.first_image(model, before)
    result = {
        "engine_ready_s": round((loader_ms + calls[0][1]) / 1000, 2),
        "loading_ahead_s": round(ahead_ms / 1000, 2),
        "restart_first_image_s": round(loader_ms / 1000 + first["first_image_s"], 2),
        "loader_node_s": round(loader_ms / 1000, 3),
        "restart_first_step_s": round(loader_ms / 1000 + first["first_step_s"], 2),
        "peak_vram_gib": first["peak_vram_gib"],
        "ram_gib": own_ram_gib(),
    }
    if way != names.OURS:
        return {f"{way}_{name}": figure for name, figure in result.items()}
    if not work.options.vram:
        return result
    del model, calls
    with measuring("a smaller card"):
        return result | {"small_card": {"ways": on_a_smaller_card(work, engines)}}


def _stock(work: Workload) -> Result:
    with measuring("stock ComfyUI's first image"):
        before, model = vram_in_use(work.device), work.load()  # Its RAM is freed once it is dropped.
        first = work.first_image(model, before)
    return {f"stock_{name}": figure for name, figure in (first | {"ram_gib": own_ram_gib()}).items()}


def _first_build(work: Workload, model: Any) -> Result:
    before, started, steps = vram_in_use(work.device), work.now(), []
    with (
        peak_of(lambda: vram_in_use(work.device), 0.05) as vram,
        peak_of(lambda: children_ram(work.is_unet), 0.5) as ram,
    ):
        engine = work.build(model)
    built, fast = work.now(), work.accelerate(model, engine)
    if not work.is_unet and not running.store().open(engine).plans:  # Without Inductor, only tuning can bring any.
        work.tune(engine)
    work.sample(fast, 2, lambda step: steps.append(work.now()))
    untuned_ms = min(work.timed(lambda: work.sample(fast))[0] for _ in range(3 if work.is_unet else 1))
    after_image = {} if work.is_unet else {"after_first_image_s": round(steps[0] - work.first_image_ended, 1)}
    return after_image | {
        "engine": engine,
        "build_s": round(built - started, 1),
        "first_step_s": round(steps[0] - started, 1),
        "build_ram_gib": ram.gib_above(),
        "build_vram_gib": vram.gib_above(before),
        "untuned_image_ms": round(untuned_ms, 1),
        "untuned_step_ms": round(untuned_ms / work.options.steps, 1),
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
    for_unets = {names.EAGER_GRAPH, names.COMPILE_GRAPH, names.OURS_WHOLE} & set(work.options.ways)
    skipped = {} if work.is_unet else dict.fromkeys(sorted(for_unets), "It is for UNets.")
    for way in sorted({names.OURS_FP8, names.OURS_INT8} & set(work.options.ways)):
        try:
            check_precision(_BUILD_INPUTS[way]["precision"], work.device, described(model)[1].architecture.dtype)
        except BackendUnavailable as error:
            skipped[way] = str(error)
    return skipped


def _prepare(work: Workload, way: str, source: Any, built: str | None) -> dict[str, Any]:
    say(f"preparing {way}")
    narrow = way == names.OURS_FP8 and not work.is_unet
    model = source if way == names.OURS else work.load(narrow) if narrow else work.load_for_another_way()
    models = {names.STOCK_FP8: model} if narrow else {}
    if way == names.COMPILE_NODE:
        models[way] = comfyui_sampling.with_compile_node(model)
    elif way in (names.EAGER_GRAPH, names.COMPILE_GRAPH):
        models[way] = comfyui_sampling.in_cuda_graph(model, compiled=way == names.COMPILE_GRAPH)
    else:
        work.tune(engine := built or work.build(model, **_BUILD_INPUTS[way]))
        work.remember(way, engine)
        models[way] = work.accelerate(model, engine)
    work.sample(models[way], 2)
    if way == names.COMPILE_NODE:
        work.sample(models[way])  # A model that reads its timestep as a number is compiled again for further ones.
    return models
