"""`trt-builder bench --engines N`: what the pack costs a host before any model runs. It needs no GPU."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..compiler.factory import factory_for
from ..compiler.shape_analysis import ShapeAnalysis
from ..core.host import Architecture, Host
from ..core.profiles import Profile
from ..hosts.comfyui import headless
from ..models.unet.ldm_unet import LDM_UNET
from ..runtime.selection import EngineSelector, Preferences
from ..service.listing import as_text, listing
from ..service.orders import Target
from ..store import Manifest, Spec, Store, catalog
from ..store.index import INDEX
from ..store.manifest import TUNER, PlanRecord
from .fixtures.comfyui_unets import CONFIGS

CPU = torch.device("cpu")

# The packages in it are those that ComfyUI has loaded before any pack.
_TIME_THE_IMPORT = """
import asyncio, dataclasses, importlib.util, json, logging, subprocess, sys, time, uuid, psutil, torch
started, spec = time.perf_counter(), importlib.util.spec_from_file_location("pack", sys.argv[1])
sys.modules["pack"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pack"])
print(time.perf_counter() - started)
"""


def run(count: int, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as name:
        home = Path(name)
        last = _fill(Store(home), count)

        def list_and_choose() -> None:
            store = Store(home)
            as_text(listing(store, with_choices=False), with_choices=False)
            chosen = EngineSelector(Target(last.architecture, Host("comfy"), CPU, store), Preferences()).choose(
                last.call
            )
            assert isinstance(chosen, Manifest) and chosen.name == last.name, chosen

        def lose_the_index() -> None:
            catalog.forget()
            (home / INDEX).unlink(missing_ok=True)

        result = {
            "engines": count,
            "manifest_kb": round((home / "engines" / last.name / catalog.MANIFEST).stat().st_size / 1e3),
            "without_index_s": _median(list_and_choose, lose_the_index, 1),
            "first_list_and_choose_s": _median(list_and_choose, catalog.forget, rounds),
            "later_list_and_choose_s": _median(list_and_choose, lambda: None, rounds),
        }
    command = [sys.executable, "-c", _TIME_THE_IMPORT, str(headless.PACK / "__init__.py")]
    times = [float(subprocess.check_output(command)) for _ in range(rounds)]
    return result | {"import_s": round(statistics.median(times), 3)}


def _fill(store: Store, count: int) -> Spec:
    """Fill a store with copies of a manifest of full-size SDXL, each for another size. Plans are random bytes."""
    architecture, source = (
        Architecture("comfyui", "ldm-unet", "SDXL", "float16", CONFIGS["sdxl"]),
        factory_for("comfyui", {}),
    )
    network, profile = source.network(architecture), Profile.of(1024, 1024)
    analysis = ShapeAnalysis(network, LDM_UNET, lambda call: source.call(network, architecture, call))
    spec = Spec(architecture, profile, profile.usual_call, backends.environment(backends.TORCH, CPU, "float16"))
    timings = dict.fromkeys((backends.TENSORRT, backends.INDUCTOR, "triton", "pytorch"), 1 / 3)
    with store.staging() as staging:
        files = [staging.add(torch.randn(150_000).numpy().tobytes(), ".plan") for _ in analysis.choices(spec)]
        choices = tuple(
            replace(choice, tactic=backends.TENSORRT, plan=PlanRecord(file.sha256[:24], file), timings=timings)
            for choice, file in zip(analysis.choices(spec), files, strict=True)
        )
        engine = Manifest(spec, choices, (), 1e-3, time.time(), 2.0, tuner=TUNER)
        store.publish(engine, staging)
    for index in range(1, count):
        profile = Profile.of(1032 + 8 * (index % 100), 512 + 8 * (index // 100))
        spec = replace(spec, profile=profile, call=profile.usual_call)
        (folder := store.home / "engines" / spec.name).mkdir()
        (folder / catalog.MANIFEST).write_text(replace(engine, spec=spec).as_json(), encoding="utf-8")
    return spec


def _median(action: Callable[[], None], prepare: Callable[[], None], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        prepare()
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 3)
