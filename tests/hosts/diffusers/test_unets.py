import copy

import pytest
import torch
from machine import BACKEND, CALL_TOLERANCE, VISIBLE, assert_ran_on_plans, finish_builds
from unets import RANGED, accelerated, call, noise, unet

import trt_builder
from trt_builder import Profile, report
from trt_builder.core.errors import BackendUnavailable, BadProfile, UnsupportedModel
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS


@pytest.fixture(scope="module")
def pair():
    return accelerated(), unet()


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"batch": 1},
        {"batch": 3},
        {"batch": 4, "width": 192, "height": 192},
        {"width": 64, "height": 64},
        {"width": 72, "height": 136},
        {"tokens": 462},
    ],
    ids=str,
)
def test_every_call_in_the_profile_matches_pytorch(pair, shape):
    fast, plain = pair
    assert relative_error(call(fast, **shape), call(plain, **shape)) < CALL_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).plan_runs == 32, "a part ran in PyTorch"
    assert all(f"-{BACKEND}-" in name for name in report(fast).engines)


def test_later_steps_see_their_own_inputs_and_leave_earlier_results_alone(pair):
    fast, plain = pair
    steps = [{"timestep": 999 - 100 * step, "seed": 10 * step} for step in range(4)]
    results = [call(fast, **step) for step in steps]
    assert report(fast).replays == 4
    for step, result in zip(steps, results, strict=True):
        assert relative_error(result, call(plain, **step)) < CALL_TOLERANCE


def test_another_checkpoint_needs_no_build(pair, shared_store):
    before = [engine.written for engine in shared_store.engines()]
    other = accelerated(seed=7)
    assert relative_error(call(other), call(unet(seed=7))) < CALL_TOLERANCE
    assert relative_error(call(other), call(pair[1])) > VISIBLE
    assert_ran_on_plans(report(other))
    assert [engine.written for engine in shared_store.engines()] == before


@pytest.mark.parametrize("in_place", [True, False])
def test_changed_weights_are_used_at_the_next_call(in_place):
    fast, plain = accelerated(), unet()
    before = call(fast)
    for network in (fast, plain):
        for name, weight in network.named_parameters():
            if "attn2.to_v" in name or "time_emb_proj" in name or "conv1" in name:
                if in_place:
                    weight.data.neg_()
                else:
                    weight.data = weight.data.neg().contiguous()
    assert relative_error(call(fast, timestep=499), call(plain, timestep=499)) < CALL_TOLERANCE
    assert relative_error(call(fast), before) > VISIBLE
    assert_ran_on_plans(report(fast))


def test_controlnet_residuals_are_inputs(pair):
    fast, plain = pair
    for seed in (3, 30):
        sides = (16, 16, 8, 8)
        extra = {
            "down_block_additional_residuals": [noise(2, 64, side, side, seed=seed) for side in sides],
            "mid_block_additional_residual": noise(2, 64, 8, 8, seed=seed),
        }
        assert relative_error(call(fast, **extra), call(plain, **extra)) < CALL_TOLERANCE
        assert_ran_on_plans(report(fast))
    assert relative_error(call(fast, **extra), call(plain)) > VISIBLE


def test_an_sdxl_style_inpainting_unet():
    style = {
        "in_channels": 9,
        "use_linear_projection": True,
        "transformer_layers_per_block": 2,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    }
    fast = accelerated(**style)
    for seed in (1, 2):
        extra = {"added_cond_kwargs": {"text_embeds": noise(2, 32, seed=seed), "time_ids": noise(2, 6, seed=seed)}}
        assert relative_error(call(fast, **extra), call(unet(**style), **extra)) < CALL_TOLERANCE
        assert_ran_on_plans(report(fast))


def hook(network):
    network.mid_block.resnets[0].register_forward_hook(lambda layer, inputs, output: -output)


def replace_forward(network):
    network.mid_block.attentions[0].transformer_blocks[0].ff.forward = lambda x: -5 * x


def tile(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def own_attention(network):
    class Processor:
        def __call__(self, attention, hidden_states, **options):
            return hidden_states

    network.set_attn_processor(Processor())


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (hook, Code.HOOK),
        (replace_forward, Code.METHOD_REPLACED),
        (tile, Code.OTHER_SETTINGS),
        (own_attention, Code.FOREIGN_CODE),
    ],
)
def test_a_patch_made_after_the_first_call_is_honoured_and_named(patch, reason):
    fast, plain = accelerated(), unet()
    before = call(fast)
    assert_ran_on_plans(report(fast))
    patch(fast), patch(plain)
    after = call(fast)
    assert relative_error(after, call(plain)) < CALL_TOLERANCE
    assert relative_error(after, before) > VISIBLE
    assert_ran_on_plans(report(fast))
    assert reason in report(fast).codes and report(fast).plan_runs < 32


def test_a_mask_is_not_ignored(pair):
    fast, plain = pair
    mask = (torch.arange(77, device=fast.device) < 2).expand(2, -1)
    masked = call(fast, encoder_attention_mask=mask)
    assert relative_error(masked, call(plain, encoder_attention_mask=mask)) < CALL_TOLERANCE
    assert relative_error(masked, call(plain)) > VISIBLE
    assert Code.UNKNOWN_ARGUMENT("encoder_attention_mask") in report(fast).reasons


def test_gradients_still_flow(pair):
    latent = noise(2, 4, 16, 16).requires_grad_()
    pair[0](latent, 999, noise(2, 77, 64)).sample.float().square().mean().backward()
    assert latent.grad.abs().sum() > 0
    assert Code.GRADIENTS in report(pair[0]).codes


def test_a_copy_runs_on_its_own_weights(pair):
    call(pair[0])
    duplicate = copy.deepcopy(pair[0])
    duplicate.load_state_dict(unet(seed=7).state_dict())
    assert relative_error(call(duplicate), call(unet(seed=7))) < CALL_TOLERANCE


def test_a_size_outside_the_profile_runs_in_pytorch_until_its_engine_is_there(pair):
    fast, plain = pair
    expected = call(plain, width=256)
    assert relative_error(call(fast, width=256), expected) < CALL_TOLERANCE
    assert Code.BEING_BUILT in report(fast).codes and not report(fast).engines
    finish_builds()
    call(fast, width=256, timestep=400)
    assert not report(fast).engines, "the engine changed in the middle of an image"
    assert relative_error(call(fast, width=256), expected) < CALL_TOLERANCE
    assert_ran_on_plans(report(fast))


def test_a_size_that_keeps_coming_gets_a_static_engine(pair, shared_store):
    fast, plain = pair
    for _ in range(3):
        assert not JOBS.pending(shared_store)
        call(fast, width=96, height=160)
        assert [name.split("-")[1] for name in report(fast).engines] == ["128x128"]
    finish_builds()
    assert relative_error(call(fast, width=96, height=160), call(plain, width=96, height=160)) < CALL_TOLERANCE
    assert [name.split("-")[1] for name in report(fast).engines] == ["96x160"]


def test_bad_requests_are_refused_before_any_work(own_store):
    from diffusers import AutoencoderKL

    with pytest.raises(UnsupportedModel, match="AutoencoderKL is not supported"):
        trt_builder.accelerate(AutoencoderKL())
    with pytest.raises(UnsupportedModel, match="attention_type='gated'"):
        trt_builder.accelerate(unet(attention_type="gated"))
    with pytest.raises(BadProfile, match=r"Profile\.of"):
        trt_builder.accelerate(unet(), profile=(512, 512))
    with pytest.raises(BackendUnavailable, match="Choose one of"):
        trt_builder.accelerate(unet(), profile=RANGED, backend="fast")
    with pytest.raises(BackendUnavailable, match=r"NVIDIA GPU|not installed"):
        trt_builder.accelerate(unet().cpu(), profile=Profile.of(64, 64), backend="tensorrt")
    assert not own_store.home.exists()
