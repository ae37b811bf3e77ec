"""Timing all ways in turn."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..cuda.graphs import give_back_memory
from ..hosts.comfyui import headless, running
from ..hosts.comfyui.adapters.obstacles import KEY
from . import options as names
from .meters import GIB, Stopwatch, card_time, matmul_tflops, off_card_gib, peak_of, say, take_turns, vram_in_use
from .workload import Result, Workload


def in_turns(work: Workload, ways: dict[str, Callable[[int | None], Tensor]], warm_ups: int = 1) -> dict[str, Result]:
    """Time ways that each take a number of steps, or None for all. The others are compared with the first."""
    whole = {way: functools.partial(run, None) for way, run in ways.items()}
    # On a small card, the last way has pushed the next one out.
    steps = 2 if work.is_unet else 1
    return take_turns(whole, work.options.rounds, work.device, lambda way: [ways[way](steps) for _ in range(warm_ups)])


def time_models(work: Workload, models: dict[str, Any], warm_ups: int = 1) -> dict[str, Result]:
    ways = in_turns(work, {way: functools.partial(work.sample, model) for way, model in models.items()}, warm_ups)
    baselines = [way for way in ways if not way.startswith(names.OURS)]
    for way, row in ways.items():
        row |= {"step_ms": round(row["image_ms"] / work.options.steps, 3), **_what_ran(models[way])}
        for baseline in () if way in baselines else baselines:
            row[f"speedup_vs_{baseline}"] = round(ways[baseline]["image_ms"] / row["image_ms"], 3)
    say(str(ways))
    return ways


def compare(work: Workload, models: dict[str, Any]) -> Result:
    ways = time_models(work, models)
    return {"ways": ways} | {key: x for key, x in ways[names.OURS].items() if key.startswith(("speedup", "latent"))}


def transformer_figures(work: Workload, models: dict[str, Any]) -> Result:
    ours, stock = _new_prompt_ms(work, models[names.OURS], 51), _new_prompt_ms(work, models[names.STOCK], 83)
    work.sample(models[names.OURS], 1)
    return {
        "sampler_step_ms": round(work.step_ms(models[names.OURS]), 3),
        "new_prompt_ms": ours,
        "new_prompt_overhead": round(ours[0] / ours[1] - 1, 3),
        "stock_new_prompt_ms": stock,
    }


def _new_prompt_ms(work: Workload, model: Any, more_tokens: int) -> list[float]:
    """Return the first and the second image with a prompt of a length that this process has not met."""
    longer = work.with_prompts(work.seeded_prompts(more_tokens))
    work.sample(model, 1)
    return [round(work.timed(lambda: longer.sample(model))[0], 1) for _ in range(2)]


def card_times(work: Workload, models: dict[str, Any]) -> dict[str, Result]:
    times = {}
    for way, model in models.items() if work.device.type == "cuda" else ():
        say(f"the kernels of {way}")
        work.sample(model, 2 if work.is_unet else 1)
        give_back_memory(work.device)
        before = vram_in_use(work.device)
        with peak_of(lambda: vram_in_use(work.device), 0.002) as peak:
            times[way] = card_time(functools.partial(work.sample, model))
        times[way] |= {"sampling_vram_gib": peak.gib_above(before), **_what_ran(model)}
    return times


def on_a_smaller_card(work: Workload, engines: dict[str, str]) -> dict[str, Result]:
    """Time the ways on a smaller card. Each file's are timed apart, since one network pushes the other off."""
    rows: dict[str, Result] = {}
    for stock, ours in ((names.STOCK, engines.keys() - {names.OURS_FP8}), (names.STOCK_FP8, {names.OURS_FP8})):
        if ours <= engines.keys():
            headless.hold_to(int(work.options.vram * GIB))
            model = work.load(narrow=stock == names.STOCK_FP8 and not work.is_unet)
            models = {stock: model} | {way: work.accelerate(model, engines[way]) for way in sorted(ours)}
            # Without dynamic VRAM, ComfyUI settles which weights stay on the card only at a way's second image.
            rows |= time_models(work, models, warm_ups=1 if work.options.dynamic_vram else 2)
    return rows


def step_figures(work: Workload, model: Any) -> Result:
    step_ms, (call_ms, tflop) = work.step_ms(model), _network_call(work, model)
    rate = matmul_tflops(work.device)
    return {
        "network_call_ms": round(call_ms, 3),
        "sampler_step_ms": round(step_ms, 3),
        "sampler_step_overhead": round(step_ms / call_ms - 1, 3),
        "call_tflop": round(tflop, 3),
        "matmul_tflops": round(rate, 1),
        "share_of_arithmetic_limit": round(tflop / rate / (call_ms / 1000), 3),
    }


def _what_ran(model: Any) -> Result:
    if not (accelerator := model.get_attachment(KEY)):
        return {}
    report = accelerator.report
    copy_bytes = sum(engine.copy_bytes for engine in running.store().engines() if engine.name in report.engines)
    return {
        "tensorrt_share": round(report.tensorrt_share, 3),
        "plan_share": round(report.plan_share, 3),
        "left_out": report.left_out,
        "within_blocks": report.within_blocks,
        "tactics": sorted(report.ms),
        "plan_runs": report.plan_runs,
        "engine_calls": report.engines.total(),
        "graph_replays": report.replays,
        "block_replays": report.block_replays,
        "streamed_blocks": report.streamed,
        "off_card_gib": off_card_gib(model),
        "fp8_gib": round(copy_bytes / GIB, 3),
        "notes": report.notes,
        "patched_weights": len(model.patches),
    }


def _network_call(work: Workload, model: Any) -> tuple[float, float]:
    """Return the time of one call with no sampler around it, and its arithmetic in TFLOP."""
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
