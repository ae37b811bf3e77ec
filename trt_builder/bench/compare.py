"""Timing all ways in turn."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..hosts.comfyui import running
from ..hosts.comfyui.obstacles import KEY
from . import options as names
from .meters import GIB, Stopwatch, matmul_tflops, take_turns
from .workload import Result, Workload


def in_turns(work: Workload, ways: dict[str, Callable[[int | None], Tensor]], warm_ups: int = 1) -> dict[str, Result]:
    """Each way is given a number of steps, or None for all. The first is the one that the others are compared with."""
    whole = {way: functools.partial(run, None) for way, run in ways.items()}
    # On a small card, the last way has pushed the next one out.
    return take_turns(whole, work.options.rounds, work.device, lambda way: [ways[way](2) for _ in range(warm_ups)])


def compare(work: Workload, models: dict[str, Any]) -> Result:
    ways = in_turns(work, {way: functools.partial(work.sample, model) for way, model in models.items()})
    for way, row in ways.items():
        row |= {"step_ms": round(row["image_ms"] / work.options.steps, 3), **what_ran(models[way])}
    ours = ways[names.OURS]
    step_ms, (call_ms, tflop) = _sampler_step_ms(work, models[names.OURS]), _network_call(work, models[names.OURS])
    rate = matmul_tflops(work.device)
    baselines = [way for way in ways if not way.startswith(names.OURS)]
    for way in ways.keys() - baselines:
        ways[way] |= {f"speedup_vs_{b}": round(ways[b]["image_ms"] / ways[way]["image_ms"], 3) for b in baselines}
    return {
        "ways": ways,
        **{f"speedup_vs_{way}": ours[f"speedup_vs_{way}"] for way in baselines},
        "latent_error": ours["latent_error"],
        "network_call_ms": round(call_ms, 3),
        "sampler_step_ms": round(step_ms, 3),
        "sampler_step_overhead": round(step_ms / call_ms - 1, 3),
        "step_overhead": round(ours["step_ms"] / call_ms - 1, 3),
        "call_tflop": round(tflop, 3),
        "matmul_tflops": round(rate, 1),
        "share_of_arithmetic_limit": round(tflop / rate / (call_ms / 1000), 3),
    }


def what_ran(model: Any) -> Result:
    if not (accelerator := model.get_attachment(KEY)):
        return {}
    report = accelerator.report
    fp8_bytes = sum(engine.fp8_bytes for engine in running.store().engines() if engine.name in report.engines)
    return {
        "tensorrt_share": round(report.tensorrt_share, 3),
        "plan_runs": report.plan_runs,
        "engine_calls": report.engines.total(),
        "graph_replays": report.replays,
        "fp8_gib": round(fp8_bytes / GIB, 3),
    }


def _sampler_step_ms(work: Workload, model: Any) -> float:
    """From the end of an image's first step to the end of its last, for each step."""
    times = []
    for _ in range(work.options.rounds):
        watch = Stopwatch(work.device)
        work.sample(model, on_step=watch.lap)
        times.append(watch.mean_ms())
    return statistics.median(times)


def _network_call(work: Workload, model: Any) -> tuple[float, float]:
    """The time of one call with no sampler around it, and its arithmetic in TFLOP."""
    from torch.utils.flop_counter import FlopCounterMode

    accelerator, times = model.get_attachment(KEY), []
    with work.first_call(model) as calls:
        work.sample(model, 2)
    call = calls[0][0]
    with accelerator.image():
        for _ in range(work.options.rounds):
            watch = Stopwatch(work.device)
            for step in range(work.options.steps):
                accelerator.run(call)
                watch.lap(step)
            times.append(watch.mean_ms())
    with FlopCounterMode(display=False) as counter:
        call.in_pytorch()
    return statistics.median(times), counter.get_total_flops() / 1e12
