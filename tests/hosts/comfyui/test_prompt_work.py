"""What a model computes from its prompt alone, it computes once for an image."""

import functools

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans
from small_models import noise
from workflow import report
from zoo import ZOO

from trt_builder.bench.fixtures import comfyui_sampling
from trt_builder.core.overrides import replaced
from trt_builder.hosts.comfyui.adapters.model import with_engines
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.block.prompt_work import PromptWork
from trt_builder.runtime.selection import Preferences

Z_IMAGE, REFINERS, STEPS = ZOO["Z-Image"], 2, 4


def sample(model, seed=1, cfg=1.0, on_step=None):
    """The prompts are of two lengths, so each has calls of its own."""
    prompts = ([[noise(1, tokens, Z_IMAGE.prompt_width, seed=seed + tokens), {}]] for tokens in (13, 11))
    return comfyui_sampling.sample(model, *prompts, torch.zeros(1, 16, 16, 16), STEPS, cfg, on_step)


@pytest.fixture
def models():
    model = Z_IMAGE.load()
    sample(fast := with_engines(model, Preferences(wait=True)), cfg=3.0)
    return fast, model


@pytest.mark.each_comfyui
@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_the_refiners_of_each_prompt_run_once(models, cfg):
    fast, model = models
    for seed in (1, 2):
        actual = sample(fast, seed, cfg)
        assert_ran_on_plans(report(fast))
        assert report(fast).reused == REFINERS * (STEPS - 1) * (1 if cfg == 1 else 2)
        assert relative_error(actual, sample(model, seed, cfg)) < LATENT_TOLERANCE
    assert torch.equal(sample(fast, 2, cfg, on_step=lambda *_: None), actual) and not report(fast).reused


def test_a_block_that_was_wrongly_taken_for_such_work_costs_one_new_start(models):
    fast, model = models
    expected, network = sample(fast), fast.get_attachment("trt_builder").network
    network.prompt_work = PromptWork()
    network.prompt_work._steady_blocks |= set(map(id, network.first_blocks))
    images = network.images
    assert torch.equal(sample(fast), expected) and network.images == images + 2
    assert torch.equal(sample(fast), expected) and network.images == images + 3
    assert_ran_on_plans(report(fast))
    assert report(fast).reused == REFINERS * (STEPS - 1) and relative_error(expected, sample(model)) < LATENT_TOLERANCE


def test_a_call_that_comes_twice_counts_as_the_engines(models):
    def twice(executor, *args, **kwargs):
        executor(*args, **kwargs)
        return executor(*args, **kwargs)

    fast, model = models
    expected, network = sample(model), fast.get_attachment("trt_builder").network
    network.prompt_work = PromptWork()
    with replaced(fast.model, _apply_model=functools.partial(twice, fast.model._apply_model)):
        assert relative_error(sample(fast), expected) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert not report(fast).notes
