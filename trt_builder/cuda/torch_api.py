"""PyTorch's private API, and what differs between the releases that hosts have, from WebUI's 2.1 on."""

import functools
import importlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..core.tree_spec import is_record, record

VERSION = tuple(int(number) for number in torch.__version__.split(".")[:2])
CALL_OVERRIDE = "_compiled_call_impl"
"""A module calls this attribute, if it is set, in place of its hooks and its forward."""
_IMPORTING = threading.Lock()

scaled_mm = torch._scaled_mm


def int8_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply in INT8, padded to the more than 16 rows that cuBLAS takes."""
    return torch._int_mm(torch.nn.functional.pad(x, (0, 0, 0, max(0, 32 - len(x)))), weight)[: len(x)]


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Map over a tree, also inside dataclasses, without registering those for the whole process."""
    return _pytree.tree_map(
        lambda leaf: record(type(leaf), tree_map(function, vars(leaf))) if is_record(leaf) else function(leaf), tree
    )


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Return new lists and dicts like those of `tree`, with other tensors."""
    rest = iter(tensors)
    return tree_map_only(Tensor, lambda tensor: next(rest), tree)


def tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_flatten(tree)[0]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return what autocast computes in, if it is on."""
    if VERSION >= (2, 4):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else nullcontext()


def attention_kernels(*names: str) -> AbstractContextManager[Any]:
    """Limit attention to some of "cudnn", "flash", "efficient" and "math", preferred in the order given."""
    if VERSION < (2, 6):  # These have no order of preference, and no cuDNN attention that is fit for use.
        return torch.backends.cuda.sdp_kernel("flash" in names, "math" in names, "efficient" in names)
    from torch.nn.attention import SDPBackend, sdpa_kernel

    kernels = [getattr(SDPBackend, "MATH" if name == "math" else f"{name.upper()}_ATTENTION") for name in names]
    return sdpa_kernel(kernels, set_priority=True)


def in_callers_mode(tensor: Tensor) -> Tensor:
    """Return a tensor with the same memory that the caller may write into, also outside inference mode."""
    if torch.is_inference_mode_enabled():
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors in a few kernels, however many tensors there are."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, torch.inf))


def stall(cycles: int) -> None:
    """Hold the current stream up, and not Python."""
    torch.cuda._sleep(cycles)


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def is_sole_owner(tensor: Tensor) -> bool:
    """Tell whether no other tensor, such as one of a state dict, and no mapped file shares a tensor's memory."""
    storage, use_count = tensor.untyped_storage(), getattr(torch._C, "_storage_Use_Count", None)
    if use_count is None or not hasattr(storage, "resizable"):
        return False
    if not storage.resizable() or storage.nbytes() != tensor.nbytes:
        return False
    return use_count(storage._cdata) <= 2  # The tensor, and `storage` here.


def inductor() -> Any:
    return importlib.import_module("torch._inductor")


def import_inductors_loader() -> None:
    """Import what loads Inductor's plans, which takes seconds. Its modules import each other, so threads take turns."""
    with _IMPORTING:
        for name in ("torch._inductor.compile_fx", "functorch.compile"):
            importlib.import_module(name)


def sound_launcher() -> AbstractContextManager[Any]:
    """Turn Inductor's static launcher off where it reads the stream as a C long, which has 32 bits on Windows."""
    overflows = sys.platform == "win32" and (2, 8) <= VERSION < (2, 10)
    return inductor().config.patch(use_static_cuda_launcher=False) if overflows else nullcontext()


def inductor_kernel_class() -> Any:
    """Return the class of Inductor's kernels, or None until one has been loaded."""
    return getattr(sys.modules.get("torch._inductor.runtime.triton_heuristics"), "CachingAutotuner", None)


@functools.cache
def keep_onnx_translations() -> None:
    """Have PyTorch parse its translations to ONNX once. For each export, that takes as long as a part."""
    with suppress(ImportError, AttributeError):
        registry = importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry
        registry.from_torchlib = staticmethod(functools.cache(registry.from_torchlib))


@contextmanager
def without_torchscript_tracer() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def kernel_ms(work: Callable[[], Any]) -> dict[str, float]:
    """Return the card's own time for `work`, by kernel: without waits, and without copies from RAM."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profile.profiler.kineto_results.events():  # type: ignore[union-attr]
        if event.device_type().name == "CUDA" and "HtoD" not in event.name():
            times[event.name()] += event.duration_ns() / 1e6
    return times
