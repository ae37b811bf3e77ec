"""CUDA graphs, and the one stream and memory pool that each device has for them."""

import functools
import gc
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .cuda_driver import trim_graph_memory
from .torch_api import copy_each, inductor_kernel_class

LOCK = threading.RLock()
"""Held for each network call: all networks share the graphs' memory and the loaded plans."""

Siblings = weakref.WeakSet[torch.cuda.CUDAGraph]
"""Graphs that share their memory."""
_FEW, _SMALL_BYTES = 8, 1 << 18


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.stream, self.uploads = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self.caller = torch.cuda.current_stream(device)
        self.graphs: Siblings = weakref.WeakSet()


_lane = functools.cache(_Lane)


def keep_in_order(device: torch.device) -> None:
    """Have the caller's stream wait for the last call on another, since all graphs share their memory."""
    if device.type == "cuda" and (caller := torch.cuda.current_stream(device)) != (lane := _lane(device)).caller:
        caller.wait_stream(lane.caller)
        lane.caller = caller


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work in order with the caller's stream, but off it: the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    stream, caller = _lane(device).stream, torch.cuda.current_stream(device)
    if caller == stream:
        yield
        return
    stream.wait_stream(caller)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the card on a stream of its own, so that Python does not wait for what is queued."""
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor
    stream, caller = _lane(device).uploads, torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=not tensor.is_pinned())  # Either way, it has been read on return.
    caller.wait_stream(stream)
    copy.record_stream(caller)
    return copy


def capture(work: Callable[[], Any], device: torch.device, siblings: Siblings | None = None) -> Callable[[], Any]:
    """Return a function that repeats `work`, which has run once on `own_stream` before.

    It shares its memory with `siblings`, or all others, so it must leave its results in tensors made outside it.
    On the CPU there is nothing to capture, and `work` itself is returned.
    """
    if device.type != "cuda":
        return work
    graph, siblings = torch.cuda.CUDAGraph(), _lane(device).graphs if siblings is None else siblings
    # A pool lives only as long as one of its graphs does.
    sibling = next(iter(siblings), None)
    with own_stream(device), no_collection(), _inductor_by_address():
        graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
        try:
            work()
        except BaseException as error:
            # Under cudaMallocAsync, freeing a captured tensor after the capture aborts the process.
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    siblings.add(graph)
    return graph.replay


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def fill(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Copy each tensor into its buffer. Of many, the small ones share a kernel."""
    small: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for buffer, tensor in zip(buffers, tensors, strict=True):
        if len(buffers) > _FEW and buffer.nbytes <= _SMALL_BYTES:
            small.setdefault(buffer.dtype, []).append((buffer, tensor))
        else:
            buffer.copy_(tensor)
    for pairs in small.values():
        copy_each(*zip(*pairs, strict=True))


def give_back_memory(device: torch.device) -> None:
    """Return to the driver what graphs and tensors that are gone have left behind."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        trim_graph_memory(device.index or 0)


@contextmanager
def no_collection() -> Iterator[None]:
    """Turn the collector off for a while. Freeing an old graph or plan would ruin a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _inductor_by_address() -> Iterator[None]:
    """Hand Inductor's kernels addresses in place of tensors, on this thread.

    Given a tensor, their launcher asks the driver whether its memory exists. Under cudaMallocAsync, ComfyUI's
    default, what is allocated during a capture does not exist yet, so the launch would be refused.
    """
    kernel_class = inductor_kernel_class()
    if kernel_class is None or torch.cuda.get_allocator_backend() != "cudaMallocAsync":
        yield
        return
    run, thread = kernel_class.run, threading.get_ident()

    def run_by_address(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            args = tuple(arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args)
        return run(kernel, *args, **kwargs)

    kernel_class.run = run_by_address
    try:
        yield
    finally:
        kernel_class.run = run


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
