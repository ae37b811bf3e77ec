"""What else people do with a pipeline once it is accelerated."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
from machine import DEVICE, DTYPE, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from small_pipelines import assert_same, controlnet, fast, render, sd, sdxl
from unets import call, noise

import trt_builder
from trt_builder import report
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.unet.whole_call import NetworkSegment, Replay


def test_a_seed_repeats_to_the_bit_whatever_came_between():
    ours = fast(sd())
    first = render(ours)
    assert_ran_on_plans(report(ours))
    render(ours, seed=2, guidance_scale=1.0, num_images_per_prompt=2)
    render(ours, prompt="a dog", width=96, height=96, output_type="latent")
    assert torch.equal(render(ours), first) and torch.equal(render(fast(sd())), first)


def test_threads_share_a_pipeline_and_its_unet():
    ours = fast(sd())

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
            return render(ours, seed) if seed % 2 else call(ours.unet, seed=seed).cpu()

    expected = list(map(work, range(8)))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(work, range(8)), expected))
    assert_ran_on_plans(report(ours))


def test_restore_leaves_the_pipeline_as_it_was():
    pipeline = sd()
    networks = pipeline.unet, pipeline.vae.decoder, pipeline.text_encoder
    expected, attributes = render(pipeline), [set(vars(each)) for each in networks]
    render(fast(fast(pipeline)))
    assert_ran_on_plans(report(pipeline))
    assert trt_builder.restore(trt_builder.restore(pipeline)) is pipeline
    assert type(pipeline) is diffusers.StableDiffusionPipeline and torch.equal(render(pipeline), expected)
    assert [set(vars(each)) for each in networks] == attributes
    with pytest.raises(trt_builder.TRTBuilderError, match="not accelerated"):
        report(pipeline)


def test_a_dropped_pipeline_is_freed():
    ours = fast(sd())
    render(ours)
    weight = weakref.ref(ours.unet.conv_in.weight)
    del ours
    gc.collect()
    assert weight() is None


def test_save_pretrained(tmp_path):
    ours, plain = fast(sd()), sd()
    assert_same(ours, plain)
    for name in ("unet", "vae"):
        assert len({safetensors.torch.save(getattr(each, name).state_dict()) for each in (ours, plain)}) == 1
    assert_same(ours, plain)
    ours.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, torch_dtype=DTYPE).to(DEVICE)
    assert type(loaded) is diffusers.StableDiffusionPipeline and torch.equal(render(loaded), render(plain))


def test_moving_away_and_back():
    ours, plain = fast(sd()), sd()
    assert_same(ours, plain)
    assert ours.to("cpu", torch.float64).to(DEVICE, DTYPE) is ours
    assert_same(ours, plain)


@pytest.mark.parametrize("offload_first", [True, False])
def test_model_offload(offload_first):
    ours, plain = sdxl() if offload_first else fast(sdxl()), sdxl()
    ours.enable_model_cpu_offload(device=DEVICE)
    ours = fast(ours) if offload_first else ours
    for _ in range(2):
        assert_same(ours, plain)
        assert ours.unet.device.type == "cpu" and report(ours).replays == 3
    assert not ON_GPU or not ours.unet._trt_builder.accelerator.holds_memory
    assert relative_error(render(trt_builder.restore(ours)), render(plain)) < LATENT_TOLERANCE


@pytest.mark.parametrize("hook", [None, "accelerate's", "a group's"])
def test_the_layers_are_searched_for_their_device_only_where_one_has_a_hook(hook, monkeypatch):
    ours, away = fast(sd()), torch.device("cpu", 1)
    if hook == "accelerate's":
        accelerate.hooks.add_hook_to_module(ours.vae, accelerate.hooks.AlignDevicesHook(away))
    elif hook:
        diffusers.hooks.apply_group_offloading(ours.unet.mid_block, away, offload_type="leaf_level")
    else:
        monkeypatch.setattr(ours.vae, "modules", pytest.fail)
        monkeypatch.setattr(diffusers.DiffusionPipeline, "device", DEVICE)
    assert ours._execution_device == (away if hook else DEVICE)


def test_sequential_offload_runs_in_pytorch_and_says_so():
    ours = fast(sd())
    for network in (ours.unet, ours.vae):  # As enable_sequential_cpu_offload does with each.
        accelerate.cpu_offload(network, DEVICE)
    assert relative_error(render(ours), render(sd())) < LATENT_TOLERANCE
    assert Code.NO_BLOCK in report(ours).codes


def test_weights_that_come_back_are_not_checked_again(monkeypatch):
    ours, checks, check = fast(sd()), [], NetworkSegment.check
    monkeypatch.setattr(NetworkSegment, "check", lambda *arguments: checks.append(None) or check(*arguments))
    for scale, count in ((1, 1), (1, 1), (1.5, 2)):
        ours.to(torch.float64).to(DTYPE).unet.conv_out.weight.data.mul_(scale)
        render(ours)
        assert len(checks) == count


def test_an_engine_that_overflows_in_mid_image_costs_only_time(monkeypatch):
    ours, replay, calls = fast(sd(), vae=False), Replay.__call__, []

    def overflowing(*arguments):
        calls.append(None)
        return (replay(*arguments)[0] * torch.nan,) if len(calls) == 2 else replay(*arguments)

    monkeypatch.setattr(Replay, "__call__", overflowing)
    assert relative_error(render(ours), render(sd())) < LATENT_TOLERANCE
    assert Code.NOT_FINITE in report(ours).codes


def test_a_controlnets_last_result_is_checked_too(monkeypatch):
    plain, replay = controlnet(base := sd(), 1), Replay.__call__
    ours = fast(diffusers.StableDiffusionControlNetPipeline.from_pipe(base, controlnet=controlnet(base, 1))).controlnet

    @torch.no_grad()
    def last(network):
        return network(noise(2, 4, 16, 16), 500, noise(2, 77, 64), noise(2, 3, 128, 128), return_dict=False)[1]

    def overflowing(*arguments):
        *others, result = replay(*arguments)
        return *others, result * torch.nan

    last(ours)
    assert_ran_on_plans(ours._trt_builder.accelerator.report)
    monkeypatch.setattr(Replay, "__call__", overflowing)
    assert relative_error(last(ours), last(plain)) < LATENT_TOLERANCE
