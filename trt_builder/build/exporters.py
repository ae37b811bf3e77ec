"""The processes that export graphs side by side. They never touch the GPU."""

import multiprocessing
import os
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from ..errors import BuildFailed, summary
from ..store import Store
from ..store.manifest import Shapes
from ..store.workshop import Workshop, write_atomically
from .request import Request

MAX_WORKERS = 10
BYTES_PER_WORKER = 2 << 30


def worker_count() -> int:
    """As many as the cores and the free memory allow, with one share of each left for the build process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(MAX_WORKERS, cores - 1, psutil.virtual_memory().available // BYTES_PER_WORKER - 1))


class Exporters:
    def __init__(self, request: Request, store: Store, workshop: Workshop) -> None:
        self._store, self._workshop = store, workshop
        self._count = worker_count()
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(self._count, context, _prepare, (request,))
        self.graphs: dict[str, Future[bytes]] = {}

    def start(self) -> None:
        """Let the workers load their libraries before the first graph is asked for."""
        for _ in range(self._count):
            self._pool.submit(int)

    def graph(self, graph_id: str, block: str, part: str, shapes: Shapes) -> "Future[bytes]":
        """The graph from the store, or else newly exported."""
        if graph_id not in self.graphs:
            target = self._workshop.folder / f"{graph_id}.onnx"
            if stored := _read_valid(self._store.graph(graph_id)):
                write_atomically(target, stored)
                self.graphs[graph_id] = Future()
                self.graphs[graph_id].set_result(stored)
            else:
                self.graphs[graph_id] = self._pool.submit(_export, target, block, part, shapes)
        return self.graphs[graph_id]


def _read_valid(path: Path) -> bytes | None:
    import onnx

    try:
        data = path.read_bytes()
        onnx.checker.check_model(data)
    except (OSError, ValueError, onnx.checker.ValidationError):
        return None
    return data


_worker: dict[str, Any] = {}


def _prepare(request: Request) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        from ..hosts import blueprint
        from .export import export_part

        architecture = request.spec.architecture
        network = blueprint(architecture.host, request.host_settings).network(architecture)
        _worker.update(export=export_part, network=network, architecture=architecture)
    except Exception as error:  # Raised here, it would reach the user only as a broken pool.
        _worker["error"] = error


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _export(target: Path, block: str, part: str, shapes: Shapes) -> bytes:
    if "error" in _worker:
        raise _worker["error"]
    try:
        graph = _worker["export"](_worker["architecture"], _worker["network"].get_submodule(block), part, shapes)
    except Exception as error:
        raise BuildFailed(f"{part} of {block} could not be exported ({summary(error.__cause__ or error)}).") from error
    write_atomically(target, graph)
    return graph
