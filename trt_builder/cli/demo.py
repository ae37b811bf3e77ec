"""`trt-builder demo`: the whole path on a small seeded UNet, beside PyTorch."""

import copy
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..bench.fixtures.demo_unet import SIDE, STEPS, denoise, small_unet
from ..core.errors import EngineError
from ..core.profiles import Profile
from ..hosts.diffusers import adapter
from ..models import accuracy
from ..service.jobs import JOBS
from ..store import Store


@dataclass(frozen=True)
class DemoResult:
    backend: str
    device: str
    engine: str
    plans: int
    plan_runs: int
    build_seconds: float
    relative_error: float
    pytorch_ms_per_step: float
    engine_ms_per_step: float
    speedup: float
    note: str

    def __str__(self) -> str:
        lines = [
            self.note,
            f"Built {self.engine}: {self.plans} plans in {self.build_seconds:.0f} s.",
            f"{STEPS} steps at {SIDE}x{SIDE} on {self.device}, in which plans ran {self.plan_runs} times:",
            f"  PyTorch  {self.pytorch_ms_per_step:8.2f} ms a step",
            f"  engine   {self.engine_ms_per_step:8.2f} ms a step ({self.speedup:.2f}x)",
            f"  relative error of the final latent: {self.relative_error:.2e} (limit {accuracy.LATENT_LIMIT})",
        ]
        return "\n".join(filter(None, lines))


def run_demo(backend: str) -> DemoResult:
    on_gpu = torch.cuda.is_available() and backend != backends.ONNXRUNTIME
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    unet = small_unet(device, torch.float16 if on_gpu else torch.float32)
    # A store of its own, so that the demo always shows a build and leaves nothing behind.
    with tempfile.TemporaryDirectory(prefix="trt-builder-demo-", ignore_cleanup_errors=True) as folder:
        store = Store(Path(folder))
        plain = copy.deepcopy(unet)
        started = time.perf_counter()
        adapter.accelerate(unet, Profile.of(SIDE, SIDE), backend, wait=True, store=store)
        build_seconds = time.perf_counter() - started
        actual, engine_ms = _timed(unet)
        (engine,), ran = store.engines(), adapter.report(unet)
        JOBS.cancel_all(store)
    expected, pytorch_ms = _timed(plain)
    error = accuracy.relative_error(actual, expected)
    if ran.pytorch or error > accuracy.LATENT_LIMIT:
        raise EngineError(f"The demo's engine did not do its job (relative error {error:.3g}). {ran}")
    environment = engine.spec.environment
    return DemoResult(
        backend=environment.backend,
        device=environment.device,
        engine=engine.name,
        plans=len(engine.plans),
        plan_runs=ran.plan_runs,
        build_seconds=build_seconds,
        relative_error=error,
        pytorch_ms_per_step=pytorch_ms,
        engine_ms_per_step=engine_ms,
        speedup=pytorch_ms / engine_ms,
        note=_note(environment.backend),
    )


def _note(backend: str) -> str:
    if backend == backends.ONNXRUNTIME:
        cause = "" if torch.cuda.is_available() else "No NVIDIA GPU was found. "
        return f"{cause}This ran on ONNX Runtime on the CPU, which shows that engines are right, not how fast they are."
    return (backend == backends.TORCH and backends.tensorrt_problem()) or ""


def _timed(unet: Any) -> tuple[Tensor, float]:
    latent, times = denoise(unet), []
    for _ in range(3 if unet.device.type == "cuda" else 1):
        started = time.perf_counter()
        latent = denoise(unet)
        times.append((time.perf_counter() - started) * 1000 / STEPS)
    return latent, statistics.median(times)
