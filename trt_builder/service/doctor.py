"""The check of the set-up. Each failure comes with what fixes it."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import backends
from ..backends import tensorrt_library
from ..compiler.process.request import BUILD, TRY_TRITON
from ..core import triton_setup
from ..core.errors import BackendUnavailable, TRTBuilderError
from ..core.host import Architecture, Host
from ..core.packages import install_command, release
from ..core.profiles import Profile
from ..models.unet.probe import PROBE
from ..store import Manifest, Store
from .orders import Target
from .process import run_child
from .turns import Turns

LEAST_FREE_BYTES = 1 << 30
_ONE_AT_A_TIME = threading.Lock()
# By CUDA's major release. Its minor ones run on the same driver.
_LEAST_DRIVER = {"11": 452, "12": 535, "13": 580}
_TORCH_FOR_CUDA = "--force-reinstall torch torchvision torchaudio --index-url https://download.pytorch.org/whl/cu130"


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAILED':<7}{self.subject}: {self.text}"


def examine(store: Store, device: torch.device) -> list[Finding]:
    versions = f"{torch.__version__} for CUDA {torch.version.cuda or 'none'}, on Python {platform.python_version()}"
    return [
        Finding("PyTorch", True, versions),
        _card(device),
        _tensorrt(device),
        _triton(device),
        _disk(store),
        _small_build(device),
    ]


def verdict(findings: list[Finding]) -> str:
    failed = [each.subject for each in findings if not each.ok]
    return f"Not in order: {', '.join(failed)}." if failed else "All is in order."


def _card(device: torch.device) -> Finding:
    driver, cuda = _driver(), torch.version.cuda
    least = _LEAST_DRIVER.get((cuda or "").partition(".")[0], 0)
    update = f"Driver {driver} is too old for CUDA {cuda}. Install {least} or later from nvidia.com/drivers."
    too_old = driver is not None and int(driver.partition(".")[0]) < least
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        text = f"{card.name}, sm{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, driver {driver}."
        if (card.major, card.minor) < backends.LEAST_CAPABILITY:
            return Finding("Card", False, f"{text} TensorRT needs an RTX 20 or later, so the 'torch' backend runs.")
        with suppress(BackendUnavailable):
            if backends.has_hopper_fault(backends.environment(backends.TENSORRT, device, "float16")):
                text += f" {backends.HOPPER_FAULT} So 'auto' takes the 'torch' backend."
        return Finding("Card", not too_old, f"{text} {update}" if too_old else text)
    if driver is None:
        cause = "No NVIDIA driver answers. Install one from nvidia.com/drivers."
    elif cuda is None:
        cause = f"This PyTorch has no CUDA. Run: {install_command(_TORCH_FOR_CUDA)}"
    elif too_old:
        cause = update
    else:
        cause = "Start the host without its flags for the CPU, and without CUDA_VISIBLE_DEVICES."
    return Finding("Card", False, f"Models run on the CPU, where engines gain nothing. {cause}")


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        said = subprocess.run(command, capture_output=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.match(rb"\s*(\d+\.[\d.]+)", said)
    return found[1].decode() if found else None


def _tensorrt(device: torch.device) -> Finding:
    card = torch.cuda.get_device_capability(device) if device.type == "cuda" else backends.LEAST_CAPABILITY
    if backends.tensorrt_problem() and (card < backends.LEAST_CAPABILITY or card == backends.HOPPER):
        return Finding("TensorRT", True, "Absent, and not used on this card.")
    if problem := tensorrt_library.conflict(torch.version.cuda) or backends.tensorrt_problem():
        return Finding("TensorRT", False, problem)
    library = tensorrt_library.library()
    try:
        tensorrt_library.check_card("this card", card)
    except BackendUnavailable as error:
        return Finding("TensorRT", False, str(error))
    idle = [name for name in sorted(tensorrt_library.wheels()) if ("rtx" in name) != tensorrt_library.is_rtx()]
    others = f" Installed too, and not used: {', '.join(idle)}." if idle else ""
    return Finding("TensorRT", True, f"{library.__name__} {library.__version__}.{others}")


def _triton(device: torch.device) -> Finding:
    if release("torch") < triton_setup.FIRST_TORCH:
        return Finding("Triton", True, "Not used: that takes PyTorch 2.8 or later.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return Finding("Triton", True, "Not tried, since models run on the CPU.")
    if problem := triton_setup.problem():
        return Finding("Triton", False, f"Engines are much slower without it. {problem}")
    try:
        _in_the_build_process(TRY_TRITON, device, backends.TORCH)
    except TRTBuilderError as error:
        return Finding("Triton", False, str(error))
    return Finding("Triton", True, f"{triton_setup.in_use()} has compiled and launched a kernel.")


def _disk(store: Store) -> Finding:
    folder = next((folder for folder in (store.home, *store.home.parents) if os.path.exists(folder)), store.home)
    command = "setx TRT_BUILDER_HOME FOLDER" if sys.platform == "win32" else "export TRT_BUILDER_HOME=FOLDER"
    remedy = f"or name another folder: {command}"
    try:
        # Not TemporaryFile: on Windows it retries for hours in a folder that refuses.
        (probe := folder / f"{uuid.uuid4().hex}.partial").touch()
        probe.unlink()
    except OSError as error:
        return Finding("Store", False, f"{store.home} cannot be written ({error.strerror}). Grant access, {remedy}")
    free = shutil.disk_usage(folder).free
    text = f"{store.home}, with {free / 2**30:.1f} GiB free."
    enough = free >= LEAST_FREE_BYTES
    return Finding("Store", enough, text if enough else f"{text} Make room, {remedy}")


def _small_build(device: torch.device) -> Finding:
    """Export, build, load, run and compare a tiny network."""
    started = time.perf_counter()
    try:
        (engine,) = _in_the_build_process(BUILD, device, backends.AUTO)
    except TRTBuilderError as error:
        return Finding("A small build", False, str(error))
    facts = f"{len(engine.plans)} plans on {engine.spec.environment.backend} in {time.perf_counter() - started:.0f} s"
    return Finding("A small build", True, f"{facts}.")


def _in_the_build_process(task: str, device: torch.device, backend: str) -> list[Manifest]:
    """Run a task in a store of its own, and return the engines that it has put there."""
    architecture = Architecture("probe", PROBE.name, "probe", "float16" if device.type == "cuda" else "float32", {})
    with (
        _ONE_AT_A_TIME,
        tempfile.TemporaryDirectory(prefix="trt-builder-doctor-", ignore_cleanup_errors=True) as folder,
    ):
        target = Target(architecture, Host("torch"), device, Store(Path(folder)))
        request = target.request(Profile.of(32, 32), backend)
        run_child(task, request, lambda stage, done: None, threading.Event(), Turns())
        return target.store.engines()
