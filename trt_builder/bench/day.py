"""A day's use: new prompts, three sizes and changing LoRAs, in a queue that is never idle."""

import functools
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ..core.policy import USE_PYTORCH
from ..cuda.graphs import give_back_memory
from ..cuda.timing import upload_ms
from ..hosts.comfyui import headless, running
from ..hosts.comfyui.adapters.obstacles import KEY
from ..hosts.comfyui.panel.benchmark import streams_of
from ..models.accuracy import relative_error
from ..service.jobs import JOBS
from .faults import require_every_tactic
from .fixtures import comfyui_workflows
from .meters import card_time, measuring, off_card_gib, python_ms, say
from .options import EMPTY_STORE, FULL_STORE, HALF_ON_THE_CARD, OURS, RESIDENT, STOCK
from .transformers import REQUESTS
from .workload import Result, Workload

IMAGES_PER_LORA = 5
_SHAPES = (1, 1), (13 / 16, 19 / 16), (3 / 4, 3 / 4)
_SIDE, _LENGTHS, _NEW_PROMPTS = 32, 101, 3
_LONGER = 33
"""Z-Image pads its prompts to multiples of 32 tokens."""


def run(work: Workload, phase: str) -> Result:
    """Replay the day in stock ComfyUI, or with the loader. After an empty store's resident day, the store is filled."""
    if not work.checkpoint.exists():
        say("writing a checkpoint with seeded weights")
        work.write()
        give_back_memory(work.device)
    model, images = work.with_options(replace(work.options, lora=0)).load(), _images(work, range(work.options.day))
    strengths = (1 - at / len(images) / 2 for at in range(0, len(images), IMAGES_PER_LORA))
    loras = [comfyui_workflows.with_lora(model, work.options.lora, each) for each in strengths]
    (store, card), way = phase.split(", "), STOCK if phase.startswith(STOCK) else OURS
    stocks = work.checkpoint.with_name(f"{STOCK}, {card}.safetensors")

    def start() -> Any:
        """A day's totals leave out the first use of the file and of the libraries. This orders no build."""
        first = work.through_the_loader(model, when_no_engine_fits=USE_PYTORCH) if way == OURS else model
        return work.sample_anyhow(first, 2)

    with measuring(f"a day, {phase}"):
        if card == HALF_ON_THE_CARD:
            headless.hold_to(model.model_size() // 2 + _working_bytes(work, model))
        start_s = round(work.timed(start)[0] / 1000, 2)
        row, latents, last = _replay(images, loras, way)
        row |= {"start_s": start_s} | (_again(work, last) if store == FULL_STORE else {})
        row |= {"bus_gb_s": round(1000 / upload_ms(10**9, work.device), 1)} if card == HALF_ON_THE_CARD else {}
    if way == STOCK:
        save_file({str(at): each for at, each in enumerate(latents)}, stocks)
        return {phase: row}
    expected = load_file(stocks)
    row["latent_error"] = max(relative_error(each, expected[str(at)]) for at, each in enumerate(latents))
    if (store, card) == (EMPTY_STORE, RESIDENT):
        _fill_the_store(work)
    JOBS.cancel_all(running.store())
    return {phase: row}


def _images(work: Workload, numbers: Iterable[int], more_tokens: int = 0) -> list[Workload]:
    options, images = work.options, []
    for at in numbers:
        sides = zip((options.width, options.height), _SHAPES[at % len(_SHAPES)], strict=True)
        width, height = (max(1, round(side * share / _SIDE)) * _SIDE for side, share in sides)
        sized = work.with_options(replace(options, width=width, height=height))
        more = 0 if REQUESTS[options.arch].pads_prompts else more_tokens + 1 + 37 * at % _LENGTHS
        images.append(sized.with_prompts(sized.seeded_prompts(more)))
    return images


def _replay(images: list[Workload], loras: list[Any], way: str) -> tuple[Result, list[torch.Tensor], Any]:
    """Return a row, the latents, and the last model."""
    model: Any = None

    def image(at: int) -> Any:
        nonlocal model
        if not at % IMAGES_PER_LORA:  # The loader comes after the LoRA, so it runs again.
            model = loras[at // IMAGES_PER_LORA]
            model = images[at].through_the_loader(model) if way == OURS else model
        return images[at].sample_anyhow(model)

    times, paces, latents, on_engines = [], [], [], 0
    running.sampling.add(queued := object())
    JOBS.tuning_is_held = False
    for at, work in enumerate(images):
        ms, latent = work.timed(functools.partial(image, at))
        times.append(round(ms, 1))
        paces.append(python_ms())
        latents.append(streams_of(latent).cpu().contiguous())
        report = getattr(model.get_attachment(KEY), "report", None)
        on_engines += bool(report and report.engines and not (report.pytorch or report.left_out))
    running.sampling.discard(queued)
    JOBS.tuning_is_held = True
    row = {"total_s": round(sum(times) / 1000, 2), "images_ms": times, "off_card_gib": off_card_gib(model)}
    row["python_ms"] = round(statistics.mean(paces), 2)
    if changes := times[IMAGES_PER_LORA::IMAGES_PER_LORA]:
        row["after_a_change_ms"] = statistics.median(changes)
    say(f"{way}: {row}")
    return row | ({"images_on_engines": on_engines} if way == OURS else {}), latents, model


def _again(work: Workload, model: Any) -> Result:
    """Time prompts of lengths that the day has not had, at its first size, and each of them once more."""
    images = [_images(work, [0], _LENGTHS + _LONGER * (at + 1))[0] for at in range(_NEW_PROMPTS)]
    pairs = [[each.timed(functools.partial(each.sample, model))[0] for _ in range(2)] for each in images]
    new, again = (round(statistics.median(times), 1) for times in zip(*pairs, strict=True))
    row = {"new_prompt_ms": new, "image_ms": again, "step_ms": round(images[0].step_ms(model), 1)}
    return row | (card_time(lambda: images[0].sample(model)) if work.device.type == "cuda" else {})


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
