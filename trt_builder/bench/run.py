"""Runs each phase of the benchmark in a process of its own, so that a restart is a real one."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..core.errors import TRTBuilderError
from ..core.overrides import replaced
from ..core.records import to_json
from ..hosts.comfyui.headless import PACK, find_comfyui, has_gpu, start
from ..service.jobs import JOBS
from .faults import require_every_tactic
from .options import (
    DAYS,
    EMPTY_STORE,
    FIRST_START,
    FULL_STORE,
    HALF_ON_THE_CARD,
    OURS,
    OURS_INT8,
    OURS_TORCH,
    RESIDENT,
    STOCK,
    Options,
)

MAX_ENGINES = 10_000


def run_bench(options: Options) -> dict[str, Any]:
    if options.host != "comfyui":
        from . import other_hosts, pipelines

        with replaced(JOBS, tuning_is_held=True):
            result = (pipelines if options.host == "diffusers" else other_hosts).run(options)
        require_every_tactic()
        return result
    restarts = [way for way in options.ways if way in (STOCK, OURS, OURS_TORCH, OURS_INT8) and options.restart]
    comfyui = _comfyui()
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "options.json").write_text(to_json(options), encoding="utf-8")
        if not options.triton:  # Each process of the run reads this as it starts.
            (folder / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n", encoding="utf-8")
        if options.day:
            return {"options": options, "day": _days(folder, comfyui)}
        result = _phase(FIRST_START, folder, comfyui)
        for way in (way for way in restarts if "ways" in result and way not in result["skipped"]):
            result |= _phase(way, folder, comfyui)
    for name, key in (("vram", "peak_vram_gib"), ("ram", "ram_gib")):
        for way in (way for way in ("", f"{OURS_TORCH}_", f"{OURS_INT8}_") if way + key in result):
            ours = result[way + key]
            result[f"{way}{name}_above_stock_gib"] = ours and round(ours - result[f"stock_{key}"], 3)
    if "restart_first_image_s" in result:
        result["restart_overhead_s"] = round(result["restart_first_image_s"] - result["stock_first_image_s"], 2)
    return {"options": options, **result}


def run_store_bench(count: int, rounds: int) -> dict[str, Any]:
    if not 1 <= count <= MAX_ENGINES or rounds < 1:
        raise TRTBuilderError(f"Give --engines from 1 to {MAX_ENGINES}, and --rounds of 1 or more.")
    start(_comfyui(), cpu=True)
    from . import store

    return store.run(count, rounds)


def _days(folder: Path, comfyui: Path) -> dict[str, Any]:
    days: dict[str, Any] = {}
    for phase in (each for each in DAYS if has_gpu() or HALF_ON_THE_CARD not in each):
        if EMPTY_STORE in phase:
            shutil.rmtree(folder / "store", ignore_errors=True)
        days |= _phase(phase, folder, comfyui)
    rows: dict[str, Any] = {phase: {OURS: day} for phase, day in days.items() if not phase.startswith(STOCK)}
    for phase, row in rows.items():
        row[STOCK] = days[f"{STOCK}, {phase.split(', ')[1]}"]
        row["speedup_vs_stock"] = round(row[STOCK]["total_s"] / row[OURS]["total_s"], 3)
    if half := rows.get(f"{FULL_STORE}, {HALF_ON_THE_CARD}"):
        bus_ms = half[OURS]["off_card_gib"] * 2**30 / 1e6 / half[OURS]["bus_gb_s"]
        least = max(bus_ms, rows[f"{FULL_STORE}, {RESIDENT}"][OURS]["step_ms"])
        half["step_over_resident_or_bus"] = round(half[OURS]["step_ms"] / least, 3)
    return rows


def _comfyui() -> Path:
    comfyui = find_comfyui()
    if comfyui is None:
        raise TRTBuilderError("The benchmark needs ComfyUI. Set COMFYUI_PATH to its folder.")
    if not (PACK / "nodes" / "loader.py").is_file():
        raise TRTBuilderError(
            "The benchmark uses the nodes, which the wheel lacks. Run it from a clone of the project."
        )
    return comfyui


def _phase(name: str, folder: Path, comfyui: Path) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("launch.py")), name, str(folder), str(comfyui)]
    environment = dict(os.environ, TRT_BUILDER_HOME=str(folder / "store"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    code = subprocess.run(command, stdout=sys.stderr, env=environment, check=False).returncode
    path = folder / f"{name}.json"
    result = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"error": f"Exit code {code}."}
    if "error" in result:
        raise TRTBuilderError(f"The benchmark failed. {result['error']}")
    return result
