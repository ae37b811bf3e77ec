"""Keeping our memory out of ComfyUI's allocation graph, which repeats the addresses of a block at each step.

A tensor of that graph's that outlives its block, or is freed during a pause, aborts the process. So all of ours are
made during a pause: to the graph, a block on plans allocates nothing.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

from ..private_api import ALLOCATION_GRAPH, END_OF_A_NODE, missing, require

_DEPTH = "_trt_builder_pauses"


def paused() -> AbstractContextManager[Any]:
    """See `Host.own_memory`."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()


def require_pauses() -> None:
    """Raise NotCovered if the host may record such a graph, and cannot be made to pause it."""
    from comfy.cli_args import args

    if not getattr(args, "disable_comfy_compiler", False):
        require(ALLOCATION_GRAPH)


def end_node() -> None:
    """Do what ComfyUI does after each node. An error leaves the graph open, and the next call could not begin it."""
    from comfy import memory_management, model_management, model_prefetch

    if not missing(END_OF_A_NODE) and memory_management.aimdo_enabled:
        model_prefetch.cleanup_prefetch_queues()
        model_management.reset_cast_buffers()


@contextmanager
def nested_pauses() -> Iterator[None]:
    """Meanwhile, only the outermost pause resumes the graph. The host pauses around some blocks, and within others."""
    graphs: Any = getattr(sys.modules.get("comfy_aimdo.malloc_graph"), "MallocGraph", None)
    if graphs is None or missing(ALLOCATION_GRAPH) or graphs.pause.__module__ == __name__:
        yield
        return
    own_pause, own_resume = graphs.pause, graphs.resume

    def pause(graph: Any, *args: Any, **kwargs: Any) -> None:
        own_pause(graph, *args, **kwargs)
        setattr(graph, _DEPTH, getattr(graph, _DEPTH, 0) + 1)

    def resume(graph: Any, *args: Any, **kwargs: Any) -> None:
        setattr(graph, _DEPTH, depth := max(0, getattr(graph, _DEPTH, 0) - 1))
        own_resume(graph, *args, **kwargs)  # Its arguments may end more than the pause.
        if depth:
            own_pause(graph)

    with mock.patch.multiple(graphs, pause=pause, resume=resume):
        yield
