"""diffusers' transformers, whose blocks are traced."""

import inspect
import os

import diffusers
import peft
import pytest
import small_transformers as small
import torch
from machine import (
    DEVICE,
    DTYPE,
    LATENT_TOLERANCE,
    ON_GPU,
    assert_ran_on_plans,
    finish_builds,
    no_tensor_left_to_the_collector,
)
from PIL import Image
from small_pipelines import assert_differs
from small_transformers import flux, render

import trt_builder
from trt_builder import accelerate, report
from trt_builder.compiler.process.request import is_tunable
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.block import segment as traced_block
from trt_builder.runtime.dispatch import Dispatch
from trt_builder.service import jobs
from trt_builder.weights.seeded import seeded_tensor

FOR_EVERY_RUN = ["flux", "zimage"]
OTHERS = ["flux2", "qwen", "wan", "sd3"] * bool(os.environ.get("TRT_BUILDER_TEST_ZOO"))


def assert_same(ours, plain, **changes):
    actual = render(ours, **changes)
    assert_ran_on_plans(report(ours))
    assert not report(ours).notes
    assert relative_error(actual, render(plain, **changes)) < LATENT_TOLERANCE
    return actual


@pytest.mark.parametrize("name", FOR_EVERY_RUN + OTHERS)
def test_the_first_image_and_any_other_size_run_on_plans(name, shared_store):
    make, backend = getattr(small, name), os.environ.get("TRT_BUILDER_TEST_ZOO", "auto")
    ours, plain = accelerate(make(), backend=backend), make()
    assert_same(ours, plain)
    (engine,) = report(ours).engines
    written = shared_store.open(engine).written
    with no_tensor_left_to_the_collector():
        assert_same(ours, plain, side=96, tokens=40)
    assert shared_store.open(engine).written == written
    assert not any(choice.rejected for choice in shared_store.open(engine).choices)
    assert sum(report(ours).engines.values()) == (6 if name == "wan" else 3)


def test_plans_get_an_attentions_result_as_it_lies(monkeypatch):
    def part(self, part, block, *inputs):
        given.extend(inputs)
        return real(self, part, block, *inputs)

    ours, given, real = accelerate(flux()), [], Dispatch.part
    monkeypatch.setattr(Dispatch, "part", part)
    assert_same(ours, flux())
    assert given and all(each.is_contiguous() for each in given)


def test_a_result_of_plans_is_handed_over_without_a_copy_and_may_be_written_into(monkeypatch):
    def part(self, part, block, *inputs):
        made.extend(results := real(self, part, block, *inputs))
        return results

    def halve(block, inputs, results):
        shared.append(results[1].mul_(0.5).data_ptr() in map(torch.Tensor.data_ptr, made))

    ours, plain, made, shared, real = accelerate(flux()), flux(), [], [], Dispatch.part
    monkeypatch.setattr(Dispatch, "part", part)
    monkeypatch.setattr(traced_block, "MAX_GRAPH_BYTES", 0)
    for each in (ours, plain):
        each.transformer.transformer_blocks[0].register_forward_hook(halve)
    assert_same(ours, plain)
    assert shared == [True] * 3 + [False] * 3


def test_without_waiting_the_first_image_runs_in_pytorch(own_store):
    ours = accelerate(flux(), wait=False, backend="torch")
    assert torch.equal(render(ours), render(flux())) and Code.BEING_BUILT in report(ours).codes


def test_loras_that_are_not_fused_stay_on_plans():
    ours, plain = accelerate(flux()), flux()
    without, runs = assert_same(ours, plain), report(ours).plan_runs
    for each in (ours, plain):
        torch.manual_seed(1)
        layers = ["to_q", "to_v", "proj_mlp", "x_embedder"]
        each.transformer.add_adapter(peft.LoraConfig(target_modules=layers, init_lora_weights=False))
    whole = assert_same(ours, plain)
    assert_differs(whole, without)
    assert_differs(assert_same(ours, plain, joint_attention_kwargs={"scale": 0.3}), whole)
    assert report(ours).plan_runs == runs
    assert torch.equal(render(trt_builder.restore(ours)), render(plain))


@pytest.mark.parametrize("first", [False, True], ids=["hooked after", "hooked before"])
def test_offloading_by_block(first):
    ours, plain = flux(), flux()
    steps = [accelerate, lambda each: each.transformer.enable_group_offload(DEVICE, num_blocks_per_group=1)]
    for step in reversed(steps) if first else steps:
        step(ours)
    assert_same(ours, plain)
    assert not report(ours).block_replays and ours.transformer.transformer_blocks[0].ff.net[2].weight.is_cpu
    assert torch.equal(render(trt_builder.restore(ours)), render(plain))


@pytest.mark.skipif(not ON_GPU, reason="It needs a GPU.")
def test_offloading_the_model():
    (ours := accelerate(flux())).enable_model_cpu_offload()
    for _ in range(2):
        assert_same(ours, flux())


def test_a_step_cache_calls_the_blocks_on_plans():
    ours, plain = accelerate(flux()), flux()
    without, runs = assert_same(ours, plain), report(ours).plan_runs
    for each in (ours, plain):
        each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))
    assert_differs(assert_same(ours, plain), without)
    assert report(ours).plan_runs < runs


def test_a_chosen_attention_runs_between_the_plans(monkeypatch):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, attention_backend

    math, ours = _AttentionBackendRegistry._backends[AttentionBackendName._NATIVE_MATH], accelerate(flux())
    monkeypatch.setitem(_AttentionBackendRegistry._backends, "_native_math", lambda **given: -math(**given))
    without = assert_same(ours, flux())
    with attention_backend("_native_math"):
        assert_differs(assert_same(ours, flux()), without)


@pytest.mark.parametrize("use_stream", [False, True][: 1 + ON_GPU])
def test_offloading_by_layer(use_stream):
    ours, plain = accelerate(flux()), flux()
    ours.transformer.enable_group_offload(DEVICE, offload_type="leaf_level", use_stream=use_stream)
    render(ours)
    assert_same(ours, plain)
    assert bool(report(ours).streamed) == ON_GPU and ours.transformer.transformer_blocks[0].ff.net[2].weight.is_cpu
    assert relative_error(render(trt_builder.restore(ours)), render(plain)) < LATENT_TOLERANCE


def test_what_engines_do_not_take_runs_in_pytorch_or_is_refused(tmp_path):
    with pytest.raises(trt_builder.TRTBuilderError, match="needs weights that are stored so"):
        accelerate(flux(), precision="fp8")
    on_disk = {"offload_type": "leaf_level", "offload_to_disk_path": str(tmp_path)}
    (ours := accelerate(flux())).transformer.enable_group_offload(DEVICE, **on_disk)
    assert relative_error(render(ours), render(flux())) < LATENT_TOLERANCE and Code.NOT_IN_RAM in report(ours).codes


@pytest.mark.parametrize("name", [name for name in OTHERS if name in ("qwen", "wan")])
def test_a_causal_vae_decodes_on_plans(name):
    make, backend = getattr(small, name), os.environ["TRT_BUILDER_TEST_ZOO"]
    ours, more = accelerate(make(), backend=backend), {"num_frames": 13} if name == "wan" else {}
    render(ours, output_type="pt", **more)
    finish_builds()
    assert_same(ours, make(), side=96, output_type="pt", **more)
    assert_ran_on_plans(*report(ours).vae)
    assert not report(ours).vae[0].notes


def test_pixels_come_from_the_vaes_engine():
    ours = accelerate(flux(), profile=trt_builder.Profile.of(64, 64))
    assert_same(ours, flux(), output_type="pt")
    assert_ran_on_plans(*report(ours).vae)


@pytest.mark.skipif(not OTHERS, reason="`make test-zoo` runs it.")
def test_generate_takes_a_transformers_folder(command, tmp_path):
    small.sd3().save_pretrained(tmp_path / "sd3")
    result = command("generate", tmp_path / "sd3", "a cat", "-o", tmp_path / "cat.png", "--steps", 2)
    with Image.open(tmp_path / "cat.png") as image:
        assert image.size == (result["width"], result["height"]) == (64, 64)
        assert "Steps: 2, CFG scale: 7" in image.text["parameters"]
    assert "Engine sd3-" in result["report"]


def test_a_pipeline_finds_the_networks_own_signature():
    own = inspect.signature(flux().transformer.forward)
    assert inspect.signature(accelerate(flux()).transformer.forward) == own and "guidance" in own.parameters


def test_ltx2s_vae_decodes_on_plans():
    sizes = {"latent_channels": 4, "block_out_channels": (8,), "layers_per_block": (1, 1), "patch_size": 1}
    sizes |= {"decoder_block_out_channels": (16,), "decoder_layers_per_block": (1, 1), "decoder_causal": False}
    sizes |= {"down_block_types": ("LTX2VideoDownBlock3D",), "downsample_type": ("spatiotemporal",)}
    sizes |= {"spatio_temporal_scaling": True, "decoder_spatio_temporal_scaling": True, "decoder_inject_noise": False}
    sizes |= {"upsample_residual": True, "upsample_factor": (2,), "upsample_type": ("spatiotemporal",)}
    ours, plain = flux(), small.model("AutoencoderKLLTX2Video", sizes)
    ours.vae = small.model("AutoencoderKLLTX2Video", sizes)
    accelerate(ours)
    with torch.no_grad():
        for shape in ((3, 4, 6), (5, 7, 5)):
            latent = seeded_tensor((1, 4, *shape), DTYPE, DEVICE)
            assert relative_error(ours.vae.decode(latent)[0], plain.decode(latent)[0]) < LATENT_TOLERANCE
            finish_builds()
    (decoder,) = report(ours).vae
    assert_ran_on_plans(decoder)
    assert not (decoder.notes or decoder.eager_work), str(decoder)


@pytest.mark.thorough
def test_tune_waits_for_a_transformers_tuning(own_store, monkeypatch):
    monkeypatch.setattr(jobs, "is_tunable", is_tunable)
    ours = accelerate(small.wan().transformer, backend="torch", tune=True)
    latent, prompt = (seeded_tensor(shape, DTYPE, DEVICE) for shape in ((1, 4, 2, 8, 8), (1, 7, 32)))
    with torch.no_grad():
        ours(latent, torch.ones(1, device=DEVICE), prompt)
    (engine,) = own_store.engines()
    assert engine.speedup and not any(job.is_pending for job in jobs.JOBS.of(own_store))
