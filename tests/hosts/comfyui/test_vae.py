"""The full-size VAE, on small images."""

import copy
import weakref

import pytest
import torch
from machine import ON_GPU, assert_ran_on_plans, finish_builds
from workflow import CPU, node, vae_loader

from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.core.reasons import Code
from trt_builder.graph.block import block_graph
from trt_builder.hosts.comfyui.switch.prompts import INSERTED
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS
from trt_builder.weights.seeded import seeded_tensor

# ComfyUI runs a VAE in bfloat16 on a GPU, where PyTorch's own error is about 0.015.
TOLERANCE = 0.05 if ON_GPU else 1e-4
LATENT = seeded_tensor((2, 4, 4, 6), torch.float32, CPU)


def report(vae, half):
    return vae.trt_builder_halves[half].accelerator.report


def test_decoding_runs_in_pytorch_until_its_engine_is_built(vae, shared_store):
    for engine in (each for each in shared_store.engines() if each.spec.architecture.label == "VAE decoder"):
        shared_store.remove(engine.name)
    fast, expected = vae_loader(vae), vae.decode(LATENT)
    assert relative_error(fast.decode(LATENT), expected) < TOLERANCE
    assert Code.BEING_BUILT in report(fast, "decoder").codes
    finish_builds()
    assert relative_error(fast.decode(LATENT), expected) < TOLERANCE
    assert_ran_on_plans(report(fast, "decoder"))
    assert not report(fast, "decoder").reasons and report(fast, "decoder").plan_runs >= 2 * 20
    assert torch.equal(vae.decode(LATENT), expected), "the VAE that went in has changed"
    assert fast.get_sd().keys() == vae.get_sd().keys()
    assert "vae" not in str(node("TensorRTUNetLoader").INPUT_TYPES()["optional"]["engine"][0])


def test_the_switch_puts_a_vae_on_engines_and_keeps_the_users_loader(vae):
    users = vae_loader(vae, wait=True)
    users.decode(LATENT)
    assert node(INSERTED["VAE"]).load(users)[0] is users
    (fast,) = node(INSERTED["VAE"]).load(vae)
    assert relative_error(fast.decode(LATENT), vae.decode(LATENT)) < TOLERANCE
    assert_ran_on_plans(report(fast, "decoder"))


def test_encoding_waits_for_its_engine_on_request(vae):
    image, fast = seeded_tensor((1, 35, 50, 3), torch.float32, CPU).sigmoid(), vae_loader(vae, wait=True)
    assert relative_error(fast.encode(image), vae.encode(image)) < TOLERANCE
    assert_ran_on_plans(report(fast, "encoder"))


def test_crops_and_tiles_run_on_the_same_engine_with_one_check(vae, shared_store, monkeypatch):
    from trt_builder.runtime.block.segment import TracedBlock

    fast, tiles = vae_loader(vae, wait=True), {"tile_x": 4, "tile_y": 4, "overlap": 1}
    fast.decode(LATENT)
    monkeypatch.setattr(TracedBlock, "check", None)
    for height, width in [(2, 9), (7, 3), (7, 3), (7, 3), (7, 3)]:
        crop = seeded_tensor((1, 4, height, width), torch.float32, CPU)
        assert relative_error(fast.decode(crop), vae.decode(crop)) < TOLERANCE
        assert_ran_on_plans(report(fast, "decoder"))
    monkeypatch.undo()
    assert relative_error(fast.decode_tiled(LATENT[:1], **tiles), vae.decode_tiled(LATENT[:1], **tiles)) < TOLERANCE
    assert report(fast, "decoder").plan_runs and not JOBS.pending(shared_store)


def test_a_large_image_is_checked_on_a_corner(vae, monkeypatch):
    from trt_builder.runtime.block.segment import TracedBlock

    sides, check = [], TracedBlock.check
    monkeypatch.setattr(TracedBlock, "check", lambda it, *rest: sides.append(it.inputs[0].shape[2]) or check(it, *rest))
    fast, latent = vae_loader(seeded_vae(), wait=True), seeded_tensor((1, 4, 2, 20), torch.float32, CPU)
    assert relative_error(fast.decode(latent), vae.decode(latent)) < TOLERANCE
    assert_ran_on_plans(report(fast, "decoder"))
    assert max(sides) == 64 and not report(fast, "decoder").left_out


def test_each_part_of_the_decoder_can_run_on_our_kernels(vae, shared_store):
    (fast := vae_loader(vae, wait=True)).decode(LATENT)
    traces = shared_store.open(min(report(fast, "decoder").engines)).traces
    parts = [part for trace in traces for part in block_graph(trace.graph).parts.values()]
    assert len(parts) >= 10 and all(part.fused for part in parts)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["flux", "flux2"])
def test_the_vaes_of_flux(kind):
    plain = seeded_vae(kind)
    fast, latent = vae_loader(plain, wait=True), seeded_tensor((1, plain.latent_channels, 2, 3), torch.float32, CPU)
    assert relative_error(fast.decode(latent), image := plain.decode(latent)) < TOLERANCE
    assert relative_error(fast.encode(image), plain.encode(image)) < TOLERANCE
    for half in ("decoder", "encoder"):
        assert_ran_on_plans(report(fast, half))


def test_a_wrong_engine_is_set_aside(monkeypatch):
    from trt_builder.runtime.dispatch import Dispatch

    vae = seeded_vae()
    fast, part = vae_loader(vae, wait=True), Dispatch.part
    monkeypatch.setattr(Dispatch, "part", lambda *arguments: tuple(x * 1.3 for x in part(*arguments)))
    assert relative_error(fast.decode(LATENT), vae.decode(LATENT)) < TOLERANCE
    assert Code.BLOCKS_SET_ASIDE in report(fast, "decoder").codes and not report(fast, "decoder").engines


def test_seamless_tiling_is_honoured():
    plain = seeded_vae()
    fast = vae_loader(plain, wait=True)
    before = replaying(fast).decode(LATENT)
    for model in (plain, fast):
        for layer in model.first_stage_model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"
    tiled = fast.decode(LATENT)
    assert relative_error(tiled, plain.decode(LATENT)) < TOLERANCE < relative_error(tiled, before)
    if not ON_GPU:
        assert type(copy.deepcopy(fast)) is type(plain)


def replaying(fast):
    for _ in range(3):
        fast.decode(LATENT[:1])
    assert report(fast, "decoder").replays == 1 and report(fast, "decoder").plan_runs >= 20
    return fast


def test_a_size_that_comes_again_is_one_segment_and_if_small_one_graph(either_vram, monkeypatch):
    expected = (plain := seeded_vae()).decode(LATENT)
    fast = replaying(vae_loader(plain, wait=True))
    assert relative_error(fast.decode(LATENT), expected) < TOLERANCE
    assert report(fast, "decoder").replays == 2 and not report(fast, "decoder").reasons
    monkeypatch.setattr("trt_builder.hosts.vaes._MAX_GRAPH_PIXELS", 32 * 48 - 1)
    monkeypatch.setattr("trt_builder.runtime.block.run.TracedRun.enter_block", None)
    assert relative_error(fast.decode(LATENT), expected) < TOLERANCE
    assert_ran_on_plans(report(fast, "decoder"))
    assert not report(fast, "decoder").replays


@pytest.mark.parametrize("path", ["", "mid.attn_1", "mid.block_1", "mid.block_1.conv1"])
def test_a_hook_that_comes_after_the_graph_runs_at_every_call(vae, path):
    fast, calls = replaying(vae_loader(vae, wait=True)), []
    layer = vae.first_stage_model.decoder.get_submodule(path)
    with layer.register_forward_hook(lambda layer, given, result: calls.append(1) or 0.5 * result):
        expected = vae.decode(LATENT[:1])
        for _ in range(3):
            calls.clear()
            assert relative_error(fast.decode(LATENT[:1]), expected) < TOLERANCE and calls == [1]
            assert report(fast, "decoder").plan_runs and not report(fast, "decoder").replays
    replaying(fast)


def test_a_vae_that_the_host_drops_is_gone_at_once(either_vram):
    fast = replaying(vae_loader(plain := seeded_vae(), wait=True))
    model = weakref.ref(plain.first_stage_model)
    del plain, fast
    assert model() is None
