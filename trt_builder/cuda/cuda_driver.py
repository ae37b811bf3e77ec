"""Two calls of the CUDA driver that PyTorch does not offer. Both only save memory, so neither needs to succeed."""

import ctypes
import sys
from contextlib import suppress
from typing import Any

_LIMIT_STACK_SIZE = 0


def shrink_context() -> None:
    """Free a CUDA context's stack for kernels, which a compiler does not need. The driver regrows it on demand."""
    with suppress(OSError):
        _driver().cuCtxSetLimit(_LIMIT_STACK_SIZE, ctypes.c_size_t(0))


def trim_graph_memory(device_index: int) -> None:
    """Free the memory of dead CUDA graphs, which cudaMallocAsync keeps out of the reach of `empty_cache`."""
    with suppress(OSError):
        _driver().cuDeviceGraphMemTrim(device_index)


def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
