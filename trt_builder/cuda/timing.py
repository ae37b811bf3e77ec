"""How long some work takes on the device, as it would inside a call of the network."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .graphs import capture

RUNS_PER_SAMPLE = 8
SAMPLE_MS = 5
SAMPLES = 7
ENOUGH_MS = 30
# More than any card's L2 cache. In the network, each block meets its weights cold.
COLD_BYTES = 128 << 20


def copies_for(weight_bytes: int) -> int:
    """Return how many copies of some weights to take turns with."""
    return min(RUNS_PER_SAMPLE, COLD_BYTES // max(weight_bytes, 1) + 1)


def best_ms(turns: Sequence[Callable[[], Any]], device: torch.device, in_a_graph: bool = True) -> float:
    """Return the time of one of `turns`, which all do the same work. Other programs on the card can only add to it."""

    def work() -> None:
        for index in range(runs):
            turns[index % len(turns)]()

    for turn in turns:
        turn()
    runs = 1
    if device.type == "cuda":
        runs = min(RUNS_PER_SAMPLE, max(len(turns), math.ceil(SAMPLE_MS / elapsed_ms(turns[0], device))))
    replay = capture(work, device) if in_a_graph else work
    samples = [elapsed_ms(replay, device)]
    while len(samples) < SAMPLES and (len(samples) < 3 or sum(samples) < ENOUGH_MS):
        samples.append(elapsed_ms(replay, device))
    return min(samples) / runs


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
