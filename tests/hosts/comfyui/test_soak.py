"""A long run across sizes, LoRAs, evictions and unloads, with a build going on: 2,000 steps on a GPU, 60 on the CPU."""

import gc
import itertools

import psutil
import pytest
import torch
from machine import BACKEND, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, rewrite
from paging import is_pinned, pages_of
from workflow import build, load_checkpoint, loader, lora_file, node, report, sample, with_lora, write_small

from trt_builder.backends.tensorrt import LoadedPlan
from trt_builder.hosts.comfyui import running
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.dispatch import Dispatch
from trt_builder.runtime.engine import Engine
from trt_builder.service.jobs import JOBS

STEPS, ROUNDS = (10, 20) if ON_GPU else (2, 3)
SIZES = [(64, 64), (48, 96), (72, 56), (88, 48), (56, 56)]
SLACK_MIB = 64 if ON_GPU else 400


def held():
    """Our objects, and MiB of RAM and of PyTorch's VRAM. The build shares the card, so its total would mislead."""
    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect()
    ours = sum(issubclass(type(thing), (Engine, Dispatch, LoadedPlan)) for thing in gc.get_objects())
    return ours, psutil.Process().memory_info().rss >> 20, torch.cuda.memory_reserved() >> 20 if ON_GPU else 0


def crowd_out(model, other, card):
    """Sample `other` on a card that has room for one of them. Gives the bytes that `model` lost."""
    before = pages_of(model).loaded_size()
    if card:
        card.capacity = int(1.1 * before)
        sample(other, steps=1)
        card.capacity = 1 << 40
    else:
        from comfy_aimdo import control

        control.init(
            simple_vram_headroom=torch.cuda.mem_get_info()[1] - control.get_total_vram_usage(), nvml_pressure=True
        )
        sample(other, steps=1)
        control.init(simple_vram_headroom=0, nvml_pressure=True)
    return before - pages_of(model).loaded_size()


@pytest.fixture(params=[BACKEND, "torch"] if ON_GPU else [BACKEND])
def backend(request):
    if request.param == "torch":
        request.getfixturevalue("own_store")
    return request.param


def test_memory_does_not_grow_and_every_result_is_within_the_limit(dynamic_vram, backend, checkpoint_file, tmp_path):
    import comfy.model_management

    store, model = running.store(), load_checkpoint(checkpoint_file)
    build(model, backend=backend)
    if backend == "torch":  # Only the tuner gives its UNets plans. On a shared card, it may measure them as slower.
        (job,) = JOBS.of(store)
        rewrite(store, JOBS.tune(job.request, job.host).wait(), speedup=1.5)
    other = load_checkpoint(write_small(tmp_path / "other.safetensors", seed=3))
    plain = [model, *(with_lora(model, 1.0, lora_file(model, seed)) for seed in (5, 6))]
    cases = [(index % 3, *SIZES[index % 5]) for index in range(10)]
    expected = [sample(plain[which], width=width, height=height, steps=STEPS) for which, width, height in cases]
    fast, sides, marks = [loader(each) for each in plain], itertools.count(264, 8), []
    try:
        for _ in range(ROUNDS):
            for index, (which, width, height) in enumerate(cases):
                if not JOBS.pending(store):
                    node("BuildTRTEngine").build(model, width=next(sides), height=264, backend=backend)
                if index % 4 == 3:
                    comfy.model_management.unload_all_models()
                actual = sample(fast[which], width=width, height=height, steps=STEPS)
                assert_ran_on_plans(report(fast[which]))
                assert relative_error(actual, expected[index]) < LATENT_TOLERANCE
                assert model.is_dynamic() and not is_pinned(model)
                if index % 4 == 1:
                    assert crowd_out(model, other, dynamic_vram) > 0
            marks.append(held())
    finally:
        JOBS.cancel_all(store)
    assert not [job for job in JOBS.of(store) if job.error and "x264-" in job.name]
    (objects, ram, vram), last = marks[1], marks[-1]
    assert last[0] <= objects and last[1] <= ram + SLACK_MIB and last[2] <= vram, str(marks)
