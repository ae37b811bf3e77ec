"""Flux, SD 3.5 and Wan in ComfyUI's sampler. The ways share one network: there is no room for a copy each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..hosts.comfyui import running, sampling
from ..hosts.comfyui.obstacles import KEY
from ..hosts.comfyui.seeded_models import MODELS, seeded_model
from ..service.jobs import JOBS
from ..store.manifest import FP8
from ..weights.seeded import seeded_tensor
from . import options as names
from .compare import in_turns, what_ran
from .meters import GIB, all_childrens_ram, measuring, peak_of, say
from .workload import Result, Workload

# Of the prompt, and the CFG scale.
_SAMPLING = {"flux": (256, 1.0), "sd35": (154, 4.5), "wan": (512, 6.0)}


class VideoOrImage(Workload):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        tokens, self.cfg = _SAMPLING[self.options.arch]
        empty = functools.partial(seeded_tensor, dtype=torch.float32, device=torch.device("cpu"))
        self.prompts = [
            [[empty((1, tokens, 4096), seed=seed), {"pooled_output": empty((1, 2048), seed=seed)}]] for seed in (1, 2)
        ]

    @property
    def latent_shape(self) -> tuple[int, ...]:
        batch, _, *size = super().latent_shape
        return batch, 16, *([(self.options.frames - 1) // 4 + 1] if self.options.arch == "wan" else []), *size

    def load(self, stored: torch.dtype | None = None) -> Any:
        return seeded_model(*MODELS[self.options.arch], torch.bfloat16, stored)


def by_block(work: VideoOrImage) -> Result:
    stock, ways = work.load(), work.options.ways
    work.sample(stock, 2)
    with measuring("the build"):
        result = _first_build(work, stock)
    models = {names.STOCK: stock, names.OURS: work.accelerate(stock, result["engine"])}
    engines = [result["engine"]]
    if names.OURS_FP8 in ways:
        narrow = models[names.STOCK_FP8] = work.load(torch.float8_e4m3fn)
        engines.append(work.build(narrow, frames=work.options.frames, precision=FP8))
        models[names.OURS_FP8] = work.accelerate(narrow, engines[-1])
    for engine in engines:
        work.tune(engine)
    if names.COMPILE_NODE in ways:
        say("compiling the baseline")
        models[names.COMPILE_NODE] = sampling.with_compile_node(stock)
    for model in models.values():
        work.sample(model, 2)
    with measuring("all ways in turn"):
        result |= _compare(work, models)
    if work.options.vram:
        with measuring("a smaller card"):
            models.pop(names.COMPILE_NODE, None)
            result["small_card"] = _on_a_smaller_card(work, models)
    JOBS.cancel_all(running.store())
    tuned = running.store().find(result["engine"])
    assert tuned is not None
    facts = {"device": tuned.spec.environment.device, "library": tuned.spec.environment.library}
    return result | facts | {"torch": str(torch.__version__), "engine_mb": round(tuned.size / 1e6, 1)}


def _first_build(work: Workload, model: Any) -> Result:
    started, steps = work.now(), []
    with peak_of(all_childrens_ram, 0.5) as ram:
        engine = work.build(model, frames=work.options.frames)
        manifest = running.store().find(engine)
        # Without Inductor, the torch backend has no plans, and no step counts as accelerated before tuning.
        if waits := work.options.tune and not (manifest and manifest.plans):
            work.tune(engine)
    fast = work.accelerate(model, engine)
    work.sample(fast, 2, lambda step: steps.append(work.now()))
    watch: list[float] = []
    work.sample(fast, 3, lambda step: watch.append(work.now()))
    untuned_ms = None if waits else round((watch[2] - watch[0]) * 500, 1)
    result = {"first_step_s": round(steps[0] - started, 1), "untuned_step_ms": untuned_ms}
    return {"engine": engine, "build_ram_gib": ram.gib_above(), **result}


def _compare(work: Workload, models: dict[str, Any], warm_ups: int = 1) -> Result:
    runs: dict[str, Callable[[int | None], Tensor]] = {
        way: functools.partial(work.sample, model) for way, model in models.items()
    }
    ways = in_turns(work, runs, warm_ups)
    for way, row in ways.items():
        row |= what_ran(models[way])
        for baseline in ways.keys() & {names.STOCK, names.COMPILE_NODE} if way.startswith(names.OURS) else ():
            row[f"speedup_vs_{baseline}"] = round(ways[baseline]["image_ms"] / row["image_ms"], 3)
        if accelerator := models[way].get_attachment(KEY):
            report = accelerator.report
            row["off_card_gib"] = round((models[way].model_size() - models[way].loaded_size()) / GIB, 2)
            row |= {"streamed_blocks": report.streamed, "block_replays": report.block_replays, "notes": report.notes}
    say(str(ways))
    return {"ways": ways}


def _on_a_smaller_card(work: Workload, models: dict[str, Any]) -> Result:
    """As --reserve-vram does it. Each pair is timed apart, since its network pushes the other off the card."""
    from comfy import model_management

    rows: Result = {}
    for pair in ((names.STOCK, names.OURS), (names.STOCK_FP8, names.OURS_FP8)):
        if pair[0] in models:
            model_management.unload_all_models()
            model_management.soft_empty_cache()
            free = model_management.get_free_memory(work.device)
            model_management.EXTRA_RESERVED_VRAM = free - work.options.vram * GIB
            # ComfyUI settles which weights stay on the card only at a way's second image.
            rows |= _compare(work, {way: models[way] for way in pair}, warm_ups=2)["ways"]
    return {"ways": rows}
