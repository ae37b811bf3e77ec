"""The build process. It starts without torch, so that its workers can load theirs at the same time."""

import errno
import json
import os
import shutil
import sys
import traceback
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ...backends import TORCH
from ...core.errors import BuildFailed, UnsupportedModel, is_out_of_memory, summary
from ...core.packages import install_command
from ...core.records import from_plain
from ...core.sources import TRACER
from ...store import Manifest, Store, compile_caches
from ...store.staging import StagingDir
from .link import Link
from .request import BUILD, TRY_TRITON, Request, starts_on_inductor
from .watchdog import end_if_frozen
from .workers import make_workers


def main(order_file: Path) -> None:
    link = Link(order_file.parent)
    end_if_frozen()
    # The host's sampler is bound by the CPU, and comes first. The workers inherit this.
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(5)
    try:
        order = json.loads(order_file.read_text(encoding="utf-8"))
        task, request = order["task"], from_plain(Request, order["request"])
        cache = compile_caches.folder_of(Path(request.home), request.spec.name)
        with compile_caches.caching_in(cache, request.device):
            if task == TRY_TRITON:
                _try_triton(request)
            else:
                _work(task, request, StagingDir(order_file.parent), link)
    except Exception as error:
        with suppress(OSError):  # Its output goes to the disk that may be full.
            traceback.print_exc()
        link.say(error=summary(error) + _remedy(error), unsupported=isinstance(error, UnsupportedModel))
    else:
        link.say(done=True)
    os._exit(0)


def _try_triton(request: Request) -> None:
    import torch

    from ...backends.conditions import launch_a_kernel

    launch_a_kernel(torch.device(request.device), through_inductor=request.device != "cpu")


def _work(task: str, request: Request, staging: StagingDir, link: Link) -> None:
    store, ordered = Store(Path(request.home)), request.spec
    # Another host may be at the same engine. Whoever comes second finds the work done.
    with _turn(store.lock(f"{task}-{ordered.name}"), link):
        engine = None if request.again else store.find_intact(ordered.name)
        grows = engine is not None and (bool(request.examples) or engine.is_outdated)
        if (engine is None) if task != BUILD else (engine is not None and not grows):
            return
        fell_back = request.fell_back or (engine.fell_back if engine else "")
        request = request.on_torch() if fell_back else request
        spec, cache = request.spec, compile_caches.folder_of(store.home, ordered.name)
        if spec.traced and request.tracer != TRACER:
            raise BuildFailed("TRT Builder was updated while the host was running. Restart that.")
        if request.again:
            shutil.rmtree(cache, ignore_errors=True)
        exporters, compilers = make_workers(request)
        if spec.environment.backend != TORCH or task != BUILD or starts_on_inductor(spec):
            compilers.start()
        if spec.environment.backend != TORCH and not _has_graphs(store, request):
            exporters.start()

        from ..assemble import assemble
        from ..context import BuildContext
        from ..plans import Plans
        from ..traces import BlockTraces
        from ..tune.tuner import tune
        from .tasks import compile_merging

        if task == BUILD and request.device != "cpu" and starts_on_inductor(spec):
            compilers.submit(compile_merging)  # While the blocks are traced. If it fails, so will a plan.
        link.progress("analysing the model", 0.05)
        context = BuildContext(request, store, staging)
        if isinstance(context.analysis, BlockTraces):
            stored = engine or store.find(request.former or ordered.name)
            context.analysis.trace(request, store, stored, lambda: link.progress("tracing the blocks", 0.07))
        plans = Plans(context, exporters, compilers, reuse=not request.again)
        if engine and task != BUILD:
            result = tune(context, plans, engine, link, request)
        elif engine and engine.traces == context.traces:
            return
        else:
            result = assemble(context, plans, link, engine)
        link.progress("storing", 0.98)
        if engine and isinstance(context.analysis, BlockTraces):
            others = context.analysis.choices_of_other_hosts(engine.choices, result.choices)
            result = replace(result, choices=(*result.choices, *others))
        result = replace(result, spec=ordered, fell_back=fell_back, cache_bytes=compile_caches.bounded_size(cache))
        store.publish(result, staging, request.automatic, lambda: engine is None or _may_replace(store, engine, task))


def _may_replace(store: Store, engine: Manifest, task: str) -> bool:
    """Tell whether to store a result. A deleted engine stays deleted, and one that has grown is not tuned back."""
    now = store.find(engine.name)
    return now is not None and (task == BUILD or now.written == engine.written)


def _turn(lock: FileLock, link: Link) -> AbstractContextManager[object]:
    while True:
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            link.progress("waiting for another process that is at the same engine", 0.0)


def _has_graphs(store: Store, request: Request) -> bool:
    architectures = (engine.spec.architecture.id for engine in store.summaries()[0] if engine.has_graphs)
    return not request.again and request.spec.architecture.id in architectures


def _remedy(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f". Run: {install_command('onnx onnxscript polygraphy')}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ". Free some disk space, or set TRT_BUILDER_HOME to another disk."
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return ". Grant access, or set TRT_BUILDER_HOME to another folder."
    if isinstance(error, MemoryError):
        return "Close other programs, or set TRT_BUILDER_WORKERS to 1."
    if is_out_of_memory(error):
        return " Unload other models, or build for a smaller size or batch."
    return ""
