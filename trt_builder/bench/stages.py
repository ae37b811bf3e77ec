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
from ..runtime.selection import Preferences
from ..service.jobs import JOBS
from .fixtures.comfyui_sampling import device
from .fixtures.comfyui_stages import STAGES
from .fixtures.quantised_files import in_scaled_fp8, with_int8_blocks
from .meters import allocated_gib, card_time, measuring, say, take_turns
from .options import FP8_FILE, INT8_FILE, OURS, STOCK, Options
from .tuning import finish_engines
from .workload import Result

_FORMATS: dict[str | None, Any] = {FP8_FILE: in_scaled_fp8, INT8_FILE: with_int8_blocks}
_UNTIL_A_VERDICT = 3
"""The calls of a trial: one that loads the engine, and one for each side."""


def holders_of(name: str, options: Options, folder: Path) -> dict[str, Any]:
    """Return a stage as stock ComfyUI has it, and another on engines. On the CPU they are small."""
    facts = folder / f"{name}.safetensors", device().type == "cpu", _FORMATS.get(options.file, dict)
    stock, source = (STAGES[name].loaded(*facts) for _ in "ab")
    return {STOCK: stock, OURS: any_with_engines(source, Preferences(backend=options.backend, wait=True))}


def settle(ours: Callable[[], Any], options: Options) -> None:
    """Build and tune what a run needs, and see its trial through."""
    started = time.perf_counter()
    ours()
    say(f"the first run took {time.perf_counter() - started:.1f} s")
    finish_engines(running.store(), options.tune)
    for _ in range(_UNTIL_A_VERDICT):
        ours()


def stage_figures(options: Options, folder: Path) -> Result:
    """Return the ways for each use and size."""
    stage, on_a_card, rows = STAGES[str(options.stage)], device().type == "cuda", {}
    holders = holders_of(str(options.stage), options, folder)
    for use, (run, sizes) in stage.runs.items():
        for size in sizes[2:] if on_a_card else sizes[:2]:
            ways = {way: functools.partial(as_a_node, run, holder, size) for way, holder in holders.items()}
            settle(ways[OURS], options)
            ways[STOCK]()
            with measuring(f"{use} at {size}"):
                row = take_turns(ways, options.rounds, device())
                for way, each in ways.items() if on_a_card else ():
                    row[way] |= card_time(each) | {"peak_vram_gib": allocated_gib(each, device())}
            reports = (x.accelerator.report for key, x in stages_of(holders[OURS]).items() if use in key)
            report = next(reports, None) or next(
                (x.accelerator.report for x in stages_of(holders[OURS]).values()), None
            )
            if report is None:
                raise EngineError(f"{options.stage} got no engine.")
            rows[f"{use} {'x'.join(map(str, size))}"] = {"ways": row, "report": str(report)}
            say(f"{use} at {size}: {row}. {report}")
    JOBS.cancel_all(running.store())
    return {"stage": rows}


def as_a_node(run: Any, holder: Any, size: Any) -> torch.Tensor:
    result = run(holder, size)
    end_node()
    return result
