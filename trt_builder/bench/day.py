"""A day's use: new prompts, three sizes and changing LoRAs, in a queue that is never idle."""

import functools
from dataclasses import replace
from typing import Any

import torch

from ..cuda.timing import elapsed_ms
from ..hosts.comfyui import headless, running
from ..hosts.comfyui.adapters.obstacles import KEY
from ..hosts.comfyui.panel.benchmark import streams_of
from ..models.accuracy import relative_error
from ..service.jobs import JOBS
from .faults import require_every_tactic
from .fixtures import comfyui_workflows
from .meters import GIB, measuring, say
from .options import EMPTY_STORE, HALF_ON_THE_CARD, OURS, STOCK
from .transformers import REQUESTS
from .workload import Result, Workload

IMAGES_PER_LORA = 5
_SHAPES = (1, 1), (13 / 16, 19 / 16), (3 / 4, 3 / 4)
_SIDE = 32
_BUS_BYTES = 256 << 20


def run(work: Workload, phase: str) -> Result:
    """Replay the day in stock ComfyUI and then with the loader. An empty store is left built and tuned."""
    if not work.checkpoint.exists():
        say("writing a checkpoint with seeded weights")
        work.write()
    model, images = work.with_options(replace(work.options, lora=0)).load(), _images(work)
    strengths = (1 - at / len(images) / 2 for at in range(0, len(images), IMAGES_PER_LORA))
    loras = [comfyui_workflows.with_lora(model, work.options.lora, each) for each in strengths]
    with measuring(f"a day, {phase}"):
        if HALF_ON_THE_CARD in phase:
            headless.hold_to(model.model_size() // 2 + _working_bytes(work, model))
        work.sample(model, 2)  # Neither way pays for the first use of the file and of the libraries.
        (stock, expected), (ours, actual) = (_replay(images, loras, way) for way in (STOCK, OURS))
    ours["latent_error"] = max(map(relative_error, actual, expected))
    if EMPTY_STORE in phase and HALF_ON_THE_CARD not in phase:
        _fill_the_store(work)
    JOBS.cancel_all(running.store())
    row = {STOCK: stock, OURS: ours, "speedup_vs_stock": round(stock["total_s"] / ours["total_s"], 3)}
    return {phase: row | ({"bus_gb_s": _bus_gb_s(work.device)} if HALF_ON_THE_CARD in phase else {})}


def _images(work: Workload) -> list[Workload]:
    options, images = work.options, []
    for at in range(options.day):
        sides = zip((options.width, options.height), _SHAPES[at % len(_SHAPES)], strict=True)
        width, height = (max(1, round(side * share / _SIDE)) * _SIDE for side, share in sides)
        sized = work.with_options(replace(options, width=width, height=height))
        more_tokens = 0 if REQUESTS[options.arch].pads_prompts else 1 + 37 * at % 101
        images.append(sized.with_prompts(sized.seeded_prompts(more_tokens)))
    return images


def _replay(images: list[Workload], loras: list[Any], way: str) -> tuple[Result, list[torch.Tensor]]:
    model: Any = None

    def image(at: int) -> Any:
        nonlocal model
        if not at % IMAGES_PER_LORA:  # The loader comes after the LoRA, so it runs again.
            model = loras[at // IMAGES_PER_LORA]
            model = images[at].through_the_loader(model) if way == OURS else model
        return images[at].sample_anyhow(model)

    times, latents, on_engines = [], [], 0
    running.sampling.add(queued := object())
    JOBS.tuning_is_held = False
    for at, work in enumerate(images):
        ms, latent = work.timed(functools.partial(image, at))
        times.append(round(ms, 1))
        latents.append(streams_of(latent).cpu())
        report = getattr(model.get_attachment(KEY), "report", None)
        on_engines += bool(report and report.engines and not (report.pytorch or report.left_out))
    running.sampling.discard(queued)
    JOBS.tuning_is_held = True
    row = {"total_s": round(sum(times) / 1000, 2), "images_ms": times}
    row |= {"off_card_gib": round(max(0, model.model_size() - model.loaded_size()) / GIB, 2)}
    say(f"{way}: {row}")
    return row | ({"images_on_engines": on_engines} if way == OURS else {}), latents


def _fill_the_store(work: Workload) -> None:
    for job in JOBS.pending(running.store()):
        job.wait()
    for engine in running.store().names():
        work.tune(engine)
    require_every_tactic()


def _working_bytes(work: Workload, model: Any) -> int:
    """Return what ComfyUI sets aside for sampling, beside the weights."""
    batch, *others = work.latent_shapes[0]
    return int(model.model.memory_required([batch * (1 + (work.cfg != 1)), *others]))


def _bus_gb_s(device: torch.device) -> float:
    pinned = torch.empty(_BUS_BYTES, dtype=torch.uint8, pin_memory=True)
    arrived = torch.empty_like(pinned, device=device)
    return round(_BUS_BYTES / 1e6 / elapsed_ms(lambda: arrived.copy_(pinned, non_blocking=True), device), 1)
