"""The build process's own workers: exporters, which never touch the GPU, and compilers, which share it."""

import importlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from ...core.settings import number
from .request import Request
from .watchdog import end_if_frozen

MAX_EXPORTERS = 10
# Each holds a CUDA context of 0.3 GiB. Threads would not do: TensorRT-RTX compiles one plan at a time in a process.
MAX_COMPILERS = 5
BYTES_PER_WORKER = 3 << 29
# Of each sort, for a transformer. Its weights want the RAM, and it has a handful of parts.
FOR_FEW_PARTS = 2


class Workers:
    """Processes that start when they are first needed, and end with their parent. With none, the caller works."""

    def __init__(self, request: Request, count: int, on_device: bool) -> None:
        self._request, self._count, self._on_device = request, count, on_device
        self._pool: ProcessPoolExecutor | None = None

    def start(self) -> None:
        """Let them load their libraries before there is work."""
        for _ in range(self._count):
            self._started().submit(int)

    def submit(self, task: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        if not self._count:
            return _at_once(task, self._request, *arguments)
        return self._started().submit(task, self._request, *arguments)

    def stop(self) -> None:
        """End the workers, and return once their memory is free."""
        if self._pool:
            processes = list(self._pool._processes.values())
            self._pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.kill()
            for process in processes:
                wait([process.sentinel])
        self._pool = None

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self._count, context, _prepare, (self._request, self._on_device))
        return self._pool


def make_workers(request: Request) -> tuple[Workers, Workers]:
    """Return exporters and compilers: as many as the cores and the free memory allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    total = min(cores, psutil.virtual_memory().available // BYTES_PER_WORKER - 1)
    total = number("TRT_BUILDER_WORKERS", total)
    # Classic TensorRT times kernels as it builds, so its builds must not overlap.
    classic = request.spec.environment.library.startswith("tensorrt ")
    compilers = 1 if classic else max(1, min(MAX_COMPILERS, total // 2))
    exporters = max(1, min(MAX_EXPORTERS, total - compilers))
    if request.spec.traced and not request.spec.architecture.is_image_vae:
        exporters, compilers = min(exporters, FOR_FEW_PARTS), min(compilers, FOR_FEW_PARTS)
    if total <= 2:  # Loading torch twice more would take longer than the work. Only the card needs its own process.
        exporters, compilers = 0, int(request.device != "cpu")
    return Workers(request, exporters, on_device=False), Workers(request, compilers, on_device=True)


def _at_once(task: Callable[..., Any], *arguments: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    try:
        future.set_result(task(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


def _prepare(request: Request, on_device: bool) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    end_if_frozen()
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    if not on_device:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # An error here would show only as a broken pool. The first task meets it again, and reports it.
    with suppress(Exception):
        importlib.import_module(f"{__package__}.tasks").warm_up(request, on_device)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
