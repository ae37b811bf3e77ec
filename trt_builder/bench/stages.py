"""One of a workflow's other networks beside stock ComfyUI's: at the size of its build, and at two more."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..core.errors import EngineError
from ..hosts.comfyui import running
from ..hosts.comfyui.adapters.any_network import any_with_engines
from ..hosts.comfyui.adapters.holders import stages_of
from ..hosts.comfyui.weights.allocation_graph import end_node
from ..runtime.accelerator import Accelerator
from ..runtime.selection import Preferences
from ..service.jobs import JOBS
from .fixtures.comfyui_sampling import device
from .fixtures.comfyui_stages import STAGES, SeededStage
from .fixtures.quantised_files import in_scaled_fp8, with_int8_blocks
from .meters import allocated_gib, card_time, measuring, say, take_turns
from .options import FP8_FILE, INT8_FILE, OURS, STOCK, Options
from .tuning import finish_engines
from .workload import Result

_FORMATS: dict[str | None, Any] = {FP8_FILE: lambda x: in_scaled_fp8(x, device()), INT8_FILE: with_int8_blocks}
_MAX_BUILDS = 3


def loaded(stage: SeededStage, file: Path, stored: str | None) -> Any:
    """Return a stage as stock ComfyUI has it. On the CPU it is small."""
    return stage.loaded(file, device().type == "cpu", _FORMATS.get(stored, dict))


def holders_of(name: str, options: Options, folder: Path) -> dict[str, Any]:
    """Return a stage in stock ComfyUI, and another on engines."""
    stock, source = (loaded(STAGES[name], folder / f"{name}.safetensors", options.file) for _ in "ab")
    return {STOCK: stock, OURS: switched(source, options)}


def switched(holder: Any, options: Options) -> Any:
    """Return what the switch makes of a holder. That would not use a stage's engine untuned, so then it waits."""
    return any_with_engines(holder, Preferences(backend=options.backend, wait=not options.tune))


def settle(ours: Callable[[], Any], options: Options) -> None:
    """Build, tune and load what a run needs."""
    for _ in range(_MAX_BUILDS):  # A run on an engine may show calls that the last has not.
        started = time.perf_counter()
        ours()
        if not (builds := JOBS.pending(running.store())):
            break
        for job in builds:
            say(f"{job.wait().name} is built, after {time.perf_counter() - started:.1f} s")
        finish_engines(running.store(), options.tune)
    finish_engines(running.store(), options.tune)


def see_the_trial_through(ours: Callable[[], Any], accelerator: Accelerator) -> None:
    """Make the calls by which a loader compares an engine with PyTorch."""
    ours()
    while accelerator.selector.is_trying:
        ours()


def accelerator_of(ours: Any, use: str) -> Accelerator:
    stages = getattr(ours, "trt_builder_halves", None) or stages_of(ours)
    if not stages:
        raise EngineError(f"This {type(ours).__name__} got no engine.")
    return next((x for name, x in stages.items() if use in name), next(iter(stages.values()))).accelerator


def stage_figures(options: Options, folder: Path) -> Result:
    """Return the ways for each use and size. The card's own time is taken last, since the profiler slows Python."""
    stage, on_a_card, rows, usual = STAGES[str(options.stage)], device().type == "cuda", {}, dict[str, Any]()
    holders = holders_of(str(options.stage), options, folder)
    for use, (run, sizes) in stage.runs.items():
        for size in sizes[2:] if on_a_card else sizes[:2]:
            ways = {way: functools.partial(as_a_node, run, holder, size) for way, holder in holders.items()}
            settle(ways[OURS], options)
            ways[STOCK]()
            with measuring(name := f"{use} {'x'.join(map(str, size))}"):
                see_the_trial_through(ways[OURS], accelerator := accelerator_of(holders[OURS], use))
                row = take_turns(ways, options.rounds, device())
            rows[name] = {"ways": row, "report": str(accelerator.report)}
            usual.setdefault(use, (row, ways))
            for way, each in ways.items():
                row[way]["peak_vram_gib"] = allocated_gib(each, device())
            say(f"{name}: {rows[name]}")
    with measuring("the card's own time"):
        for row, ways in usual.values() if on_a_card else ():
            for way, each in ways.items():
                row[way] |= card_time(each)
    JOBS.cancel_all(running.store())
    return {"stage": rows}


def as_a_node(run: Any, holder: Any, size: Any) -> torch.Tensor:
    result = run(holder, size)
    end_node()
    return result
