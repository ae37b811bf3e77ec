"""How long some work takes on the device, as it would inside a call of the network."""

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .graphs import capture

RUNS_PER_SAMPLE = 8
SAMPLE_MS = 5
CALM_ROUNDS, MAX_ROUNDS = 3, 10
_CALM = 1.2
# More than any card's L2 cache. In the network, each block meets its weights cold.
COLD_BYTES = 128 << 20
_UPLOADED_BYTES = 32 << 20


def copies_for(weight_bytes: int) -> int:
    """Return how many copies of some weights to take turns with."""
    return min(RUNS_PER_SAMPLE, COLD_BYTES // max(weight_bytes, 1) + 1)


class Timer:
    """Takes samples of the time of one of `turns`, which all do the same work."""

    def __init__(self, turns: Sequence[Callable[[], Any]], device: torch.device, in_a_graph: bool = True) -> None:
        def work() -> None:
            for index in range(runs):
                turns[index % len(turns)]()

        for turn in turns:
            turn()
        runs = 1
        if device.type == "cuda":
            runs = min(RUNS_PER_SAMPLE, max(len(turns), math.ceil(SAMPLE_MS / elapsed_ms(turns[0], device))))
        self._work, self._runs, self._device = work, runs, device  # A graph does not keep its tensors alive.
        self._replay = capture(work, device) if in_a_graph else work

    def __call__(self) -> float:
        return elapsed_ms(self._replay, self._device) / self._runs


def race(timers: Sequence[Callable[[], float]]) -> tuple[list[float], bool]:
    """Return each timer's ms, and whether they were steady. They take turns, so that all meet the same conditions.

    Other programs can only add time. So a round counts if all of its samples are near their timer's least.
    Beside a program that hardly rests, one lucky sample must not decide. The medians then do, scaled down by it.
    """
    rounds: list[list[float]] = []
    while len(rounds) < MAX_ROUNDS:
        rounds.append([timer() for timer in timers])
        least = [min(samples) for samples in zip(*rounds, strict=True)]
        calm = [each for each in rounds if all(x <= _CALM * best for x, best in zip(each, least, strict=True))]
        if len(calm) >= CALM_ROUNDS:
            return [statistics.median(samples) for samples in zip(*calm, strict=True)], True
    medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    alone = min(best / median for best, median in zip(least, medians, strict=True))
    return [alone * median for median in medians], False


def elapsed_ms(work: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # With the card already busy, the launch of the timed work is hidden.
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def now(device: torch.device) -> float:
    """Return the time, once the card has finished what is queued."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stages:
    """Times the stages of an image. Time in a stage within another counts for the inner one alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started, counted = now(self._device), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - counted
        self.seconds[name] += now(self._device) - started - inner

    def watch(self, owner: Any, method: str, name: str) -> None:
        setattr(owner, method, self.stage(name)(getattr(owner, method)))


def copy_ms(size: int, device: torch.device) -> float:
    """Return how long the card takes to copy so many bytes within its own memory."""
    return size * _copy_ms_per_byte(device) if device.type == "cuda" else 0.0


def upload_ms(size: int, device: torch.device) -> float:
    """Return how long so many bytes take from pinned RAM to the card."""
    return size * _upload_ms_per_byte(device) if size and device.type == "cuda" else 0.0


@functools.cache
def _upload_ms_per_byte(device: torch.device) -> float:
    source = torch.empty(_UPLOADED_BYTES, dtype=torch.uint8, pin_memory=True)
    return _least_ms_per_byte(source, torch.empty_like(source, device=device))


@functools.cache
def _copy_ms_per_byte(device: torch.device) -> float:
    return _least_ms_per_byte(*torch.empty(2, COLD_BYTES // 2, dtype=torch.uint8, device=device))


def _least_ms_per_byte(source: torch.Tensor, target: torch.Tensor) -> float:
    copy = functools.partial(target.copy_, source, non_blocking=True)
    return min(elapsed_ms(copy, target.device) for _ in range(CALM_ROUNDS)) / len(source)
