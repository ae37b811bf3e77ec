"""CUDA graphs, and the one stream and memory pool that each device has for them."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


_lane = functools.cache(_Lane)


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work in order with the caller's stream, but off it: the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    stream, caller = _lane(device).stream, torch.cuda.current_stream(device)
    stream.wait_stream(caller)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


def capture(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that repeats `work`, which has run once on `own_stream` before.

    All graphs share their memory, so `work` must leave its results in tensors that were made outside it.
    On the CPU there is nothing to capture, and `work` itself is returned.
    """
    if device.type != "cuda":
        return work
    lane, graph = _lane(device), torch.cuda.CUDAGraph()
    # A pool lives only as long as one of its graphs does.
    sibling = next(iter(lane.graphs), None)
    with own_stream(device):
        graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    lane.graphs.add(graph)
    return graph.replay


class Later:
    """A number on its way from the device. Reading it waits only for the work that was queued before it."""

    def __init__(self, scalar: Tensor) -> None:
        self._value, self._event = scalar, None
        if scalar.is_cuda:
            self._value = scalar.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(scalar.device).record_event()

    def value(self) -> float:
        if self._event is not None:
            self._event.synchronize()
        return self._value.item()
