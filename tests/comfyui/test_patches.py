"""What an engine cannot honour runs in PyTorch, and the node says why."""

import pytest
import torch
from machine import LATENT_TOLERANCE, VISIBLE, assert_ran_on_plans
from workflow import loader, report, sample

from trt_builder.accuracy import relative_error
from trt_builder.hosts.comfyui import running


def block_patch(model):
    model.set_model_output_block_patch(lambda h, skip, options: (h, -skip))


def attention_patch(model):
    model.set_model_attn2_patch(lambda q, k, v, options: (q, k, -10 * v))


def attention_replacement(model):
    model.set_model_attn1_replace(lambda q, k, v, options: 5 * q, "input", 1)


def attention_override(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, q, *args, **kwargs: q


def object_patch(model):
    model.add_object_patch("diffusion_model.input_blocks.1.0.forward", lambda x, emb: -x)


def weight_wrapper(model):
    model.add_weight_wrapper("diffusion_model.input_blocks.1.0.in_layers.2.weight", torch.neg)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (block_patch, "output_block_patch"),
        (attention_patch, "attn2_patch"),
        (attention_replacement, "attn1"),
        (attention_override, "optimized_attention_override"),
        (object_patch, "has replaced"),
        (weight_wrapper, "changes the weights"),
    ],
)
def test_a_patch_is_never_ignored(model, patch, reason, patch_first):
    plain = sample(model)
    patched = model.clone()
    patch(patched)
    fast = loader(patched) if patch_first else loader(model).clone()
    if not patch_first:
        patch(fast)
    actual = sample(fast)
    assert not report(fast).engines and reason in running.statuses["7"]
    assert relative_error(actual, plain) > VISIBLE
    assert relative_error(actual, sample(patched)) < LATENT_TOLERANCE


def test_an_option_that_nobody_knows_runs_in_pytorch(model):
    fast = loader(model)
    fast.model_options["transformer_options"]["from_the_future"] = 1
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert not report(fast).engines and "from_the_future" in running.statuses["7"]


def test_seamless_tiling_after_an_image_on_the_engine(model):
    fast = loader(model)
    before = sample(fast)
    for patcher in (fast, model):
        for layer in patcher.model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"
    tiled = sample(fast)
    assert not report(fast).engines and "settings of" in running.statuses["7"]
    assert relative_error(tiled, before) > VISIBLE
    assert relative_error(tiled, sample(model)) < LATENT_TOLERANCE


def test_a_class_that_another_pack_has_patched(model, monkeypatch):
    from comfy.ldm.modules.attention import FeedForward

    fast = loader(model)
    before = sample(fast)
    monkeypatch.setattr(FeedForward, "forward", lambda self, x: -3 * self.net(x))
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert not report(fast).engines and "FeedForward runs code from" in running.statuses["7"]
    assert relative_error(sample(fast), before) > VISIBLE


def test_a_wrapper_added_after_the_loader_runs_at_every_step_around_the_engine(model):
    def wrapped(patcher):
        clone, calls = patcher.clone(), []

        def wrapper(executor, x, *args, **kwargs):
            calls.append(x)
            return executor(x, *args, **kwargs) * (1 + 0.2 * len(calls))

        clone.add_wrapper("diffusion_model", wrapper)
        return sample(clone), len(calls)

    fast = loader(model)
    (actual, calls), (expected, _) = wrapped(fast), wrapped(model)
    assert_ran_on_plans(report(fast))
    assert calls == 3 and relative_error(actual, expected) < LATENT_TOLERANCE
    assert relative_error(actual, sample(model)) > VISIBLE


def test_torch_compile_takes_over(model):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    fast = loader(model).clone()
    set_torch_compile_wrapper(fast, backend="eager")
    assert relative_error(sample(fast, steps=1), sample(model, steps=1)) < LATENT_TOLERANCE
    assert not report(fast).engines and "torch.compile" in running.statuses["7"]
