"""Starting a kernel, and storing its result."""

import copy
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..core.errors import EngineError, summary
from ..core.triton_setup import use_pytorchs_assembler

use_pytorchs_assembler()
FP8_MAX = tl.constexpr(448.0)


class _Address(int):
    def data_ptr(self) -> int:
        return int(self)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch as `kernel[grid](...)` does. A capture gets addresses in place of tensors: see `cuda.graphs` for why.

    With meta tensors it only compiles, into Triton's cache on disk.
    """
    try:
        _launch(kernel, grid, arguments, constants)
    except RuntimeError:
        raise
    except Exception as error:  # Triton's own errors, and those of the C compiler that it calls.
        raise EngineError(f"Triton could not run a kernel ({summary(error)}). Rebuild the engine.") from error


def _launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    first, is_interpreted = getattr(arguments[0], "base", arguments[0]), not isinstance(kernel, triton.JITFunction)
    if not is_interpreted and kernel.hash is None:
        hash_callees_first(kernel)
    if is_interpreted or not (first.is_meta or torch.cuda.is_current_stream_capturing()):
        kernel[grid](*arguments, **constants)
        return
    start = kernel.run(*arguments, grid=grid, warmup=True, **constants)[(*grid, 1, 1)[:3]]
    if not first.is_meta:
        start(*map(_by_address, arguments), *(constants[name] for name in kernel.arg_names[len(arguments) :]))


def hash_callees_first(kernel: Any) -> str:
    """Return a kernel's key in Triton's cache. Left to itself, that depends on which others the process has used."""
    for callee in map(kernel.fn.__globals__.get, kernel.fn.__code__.co_names):
        if isinstance(callee, triton.JITFunction) and callee is not kernel:
            hash_callees_first(callee)
    return kernel.cache_key


@functools.cache
def processors(device: torch.device) -> int:
    if device.type == "cpu":
        return 4
    return torch.cuda.get_device_properties(device.index).multi_processor_count


@functools.cache
def shared_memory(device: torch.device) -> int:
    """Return the bytes that each processor has."""
    if device.type == "cpu":
        return 0
    return torch.cuda.get_device_properties(device.index).shared_memory_per_multiprocessor


def _by_address(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_by_address, argument))
    if isinstance(argument, TensorDescriptor):
        argument = copy.copy(argument)
        argument.base = _by_address(argument.base)
    return _Address(argument.data_ptr()) if isinstance(argument, Tensor) else argument


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert values. FP8 has no infinity, so large ones stop at its largest. NaN stays NaN."""
    if dtype.is_fp8():
        values = tl.clamp(values, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    return values.to(dtype)
