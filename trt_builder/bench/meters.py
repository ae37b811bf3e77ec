"""Time, peak memory, and the card's arithmetic rate."""

import re
import statistics
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from ..cuda.timing import elapsed_ms, now
from ..cuda.torch_api import kernel_ms
from ..models.accuracy import relative_error

GIB = 1 << 30

# The first that matches a kernel's name. Inductor names its own after the operators around them too.
_KERNELS = (
    ("rest", "^triton_"),
    ("attention", "sdpa|fmha|flash|attn|attention|attend|quant_qk|quant_v|^_round|^_center|sol_|prep_|vquant"),
    ("products", "gemm|gemv|nvjet|cutlass|xmma|matmul|conv(?!ert|rot)|product|splitk|^_gated|^_three"),
    ("rest", ""),
)
_LOGGED_KERNELS = 20

T = TypeVar("T")


def say(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


@contextmanager
def measuring(what: str) -> Iterator[None]:
    """Tell the user when other work on the machine would spoil a figure."""
    say(f"measuring {what}")
    time.sleep(0.5)  # Memory that was just freed takes a moment to show as free.
    yield
    say(f"measured {what}")


def timed(work: Callable[[], T], device: torch.device) -> tuple[float, T]:
    started = now(device)
    result = work()
    return (now(device) - started) * 1000, result


def take_turns(
    ways: Mapping[str, Callable[[], Tensor]],
    rounds: int,
    device: torch.device,
    before_each: Callable[[str], Any] = lambda way: None,
) -> dict[str, dict[str, Any]]:
    """Time the ways in turn, and compare each result with the first way's."""
    times: dict[str, list[float]] = {way: [] for way in ways}
    results = {}
    for _ in range(rounds):
        for way, run in ways.items():
            before_each(way)
            ms, results[way] = timed(run, device)
            times[way].append(ms)
    return {
        way: {
            "image_ms": round(statistics.median(times[way]), 1),
            "min_ms": round(min(times[way]), 1),
            "max_ms": round(max(times[way]), 1),
            "latent_error": relative_error(results[way], next(iter(results.values()))),
        }
        for way in ways
    }


def card_time(work: Callable[[], Any]) -> dict[str, Any]:
    """Return the card's time for some work, in all and by sort of kernel. The longest kernels are logged."""
    kernels, sorts = kernel_ms(work), dict.fromkeys(("products", "attention", "rest"), 0.0)
    for name, ms in kernels.items():
        sorts[sort_of(name)] += ms
    for name in sorted(kernels, key=kernels.__getitem__, reverse=True)[:_LOGGED_KERNELS]:
        say(f"{kernels[name]:9.1f} ms  {sort_of(name):<10}{name[:100]}")
    return {"card_ms": round(sum(sorts.values()), 1)} | {f"{sort}_ms": round(ms, 1) for sort, ms in sorts.items()}


def sort_of(kernel: str) -> str:
    return next(sort for sort, pattern in _KERNELS if re.search(pattern, kernel.lower()))


class Stopwatch:
    """Notes when the card gets to each lap, without making Python wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._laps: list[Any] = []

    def lap(self, step: int) -> None:
        self._laps.append(torch.cuda.Event(enable_timing=True) if self._on_card else time.perf_counter())
        if self._on_card:
            self._laps[-1].record()

    def mean_ms(self) -> float:
        first, last = self._laps[0], self._laps[-1]
        if self._on_card:
            last.synchronize()
        return (first.elapsed_time(last) if self._on_card else (last - first) * 1000) / (len(self._laps) - 1)


@dataclass
class Peak:
    bytes: int = 0

    def gib_above(self, base: int = 0) -> float:
        return round((self.bytes - base) / GIB, 3)


@contextmanager
def peak_of(read: Callable[[], int], interval: float) -> Iterator[Peak]:
    peak, done = Peak(read()), threading.Event()

    def watch() -> None:
        while not done.wait(interval):
            peak.bytes = max(peak.bytes, read())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
        peak.bytes = max(peak.bytes, read())


def vram_in_use(device: torch.device) -> int:
    """Return the driver's count for the whole card, which includes what TensorRT and CUDA graphs take."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def allocated_gib(work: Callable[[], Any], device: torch.device) -> float | None:
    """Return the most that `work` adds, by PyTorch's count. The driver's would hide what comes from a pool."""
    if device.type != "cuda":
        return None
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return round((torch.cuda.max_memory_allocated(device) - before) / GIB, 3)


def off_card_gib(model: Any) -> float:
    return round(max(0, model.model_size() - model.loaded_size()) / GIB, 2)


def children_ram(largest: bool) -> int:
    """Return the RAM of the largest child process, or of all. What they share counts once, where that is known."""
    sizes = [0]
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = child.memory_info() if largest else child.memory_full_info()
            sizes.append(memory.rss if largest else getattr(memory, "pss", memory.uss))
    return max(sizes) if largest else sum(sizes)


def own_ram_gib() -> float:
    """Return this process's RAM without mapped files, which the system may drop."""
    memory = psutil.Process().memory_info()
    return round((memory.rss - getattr(memory, "shared", 0)) / GIB, 3)


def python_ms() -> float:
    """Time some fixed work in Python. On a machine that shares its cores, that can drift by half within minutes."""
    return timeit.timeit(lambda: {str(at): [at] for at in range(1000)}, number=20) * 1000


def matmul_tflops(device: torch.device) -> float:
    side, dtype = (8192, torch.float16) if device.type == "cuda" else (512, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / min(elapsed_ms(lambda: matrix @ matrix, device) for _ in range(5)) / 1e9
