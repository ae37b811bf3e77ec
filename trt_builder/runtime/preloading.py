"""Loading the engine that a network will probably use, while the host does other work before its first call."""

import functools
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch

from ..backends import TRITON, inductor
from ..backends.registry import TACTICS
from ..cuda.graphs import LOCK
from ..cuda.torch_api import import_inductors_loader
from ..graph.block import block_graph
from ..graph.part import Part
from ..kernels.int8_operators import triton_multiplies_int8
from ..models.replica import Storage, replica_of
from ..models.unet.family import UNetFamily
from ..store import Manifest, Store
from ..store.manifest import ATTENTION, Choice
from ..weights import merging
from .engine import Engine
from .network import BoundNetwork

_NAME = "TRT Builder loads plans"
log = logging.getLogger(__name__)


def load_in_background(network: BoundNetwork, store: Store, find: Callable[[], Manifest | None]) -> None:
    """Load an engine on a thread. A call that comes sooner waits for one plan at most, and loads the rest itself."""

    def load() -> None:
        try:
            if manifest := find():
                with torch.cuda.device(network.device) if network.device.type == "cuda" else nullcontext():
                    _load(network, store, manifest)
            elif network.device.type == "cuda" and inductor.is_available(network.device):
                import_inductors_loader()  # The host now reads its files. A new engine may arrive in a busy queue.
        except Exception:  # The call meets the same fault, and reports it.
            log.debug("An engine could not be loaded ahead", exc_info=True)

    threading.Thread(target=load, name=_NAME).start()


def wait_for_loads() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()


def _load(network: BoundNetwork, store: Store, manifest: Manifest) -> None:
    with LOCK:
        engine, images = network.engines.get(manifest, store), network.images
        is_new, engine.is_loaded_ahead = not engine.is_loaded_ahead, True
        if is_new and triton_multiplies_int8(network.device):
            engine.with_own_caches(merging, functools.partial(merging.compile_for, manifest.spec.architecture))
    for trace, _ in engine.traces if is_new else ():
        if trace.graph:
            block_graph(trace.graph).compile()
    one_size = manifest.spec.profile.is_static and not manifest.spec.traced
    for choice in (choice for choice in engine.choices if is_new and (choice.exact or not one_size)):
        with LOCK:
            if network.images != images or not threading.main_thread().is_alive():
                return
            _prepare(network, engine, choice)


def _prepare(network: BoundNetwork, engine: Engine, choice: Choice) -> None:
    """Load a choice's plan, or our own kernels from Triton's cache on disk."""
    tactic = TACTICS.get(choice.tactic)
    if choice.plan:
        engine.plan(choice.tactic, choice.plan)
    elif tactic and tactic.name == TRITON and network.device.type == "cuda":
        drop = network.lender.bookkeeping | network.lender.patch_lists
        block = replica_of(network.module.get_submodule(choice.block), Storage({}, {}), network.dtype, "", drop)
        arguments = _part(network, engine, choice), block, choice, getattr(torch, network.dtype)
        engine.with_own_caches(
            ("ahead", choice.kind, choice.part, choice.usual), lambda: tactic.compile_kernels(*arguments)
        )


def _part(network: BoundNetwork, engine: Engine, choice: Choice) -> Part | None:
    if isinstance(network.family, UNetFamily):
        return None if choice.part == ATTENTION else network.family.part(choice.part)
    graphs = (block_graph(trace.graph) for trace, _ in engine.traces if trace.graph)
    return next((graph.parts[choice.part] for graph in graphs if choice.part in graph.parts), None)
