"""The VAEs of video models, which keep frames from one chunk for the next."""

import os
from collections import Counter

import pytest
import torch
from machine import ON_GPU, assert_ran_on_plans, finish_builds, no_tensor_left_to_the_collector, rewrite
from workflow import CPU, node, saved_by

from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.cuda.timeline import ENGINE, Timeline
from trt_builder.hosts.comfyui.adapters.vae import vae_with_engines
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.selection import Preferences
from trt_builder.service.jobs import JOBS
from trt_builder.weights.seeded import seeded_tensor

TOLERANCE = 0.05 if ON_GPU else 1e-4
BACKEND = os.environ.get("TRT_BUILDER_TEST_ZOO", "auto")
UP, LEVEL = ["compress_all", {"residual": True, "multiplier": 2}], ["res_x", {"num_layers": 1}]
DOWN = ["compress_all_res", {"multiplier": 2}]
LTX = {"decoder_blocks": [LEVEL, UP, UP, UP, LEVEL], "encoder_blocks": [LEVEL, DOWN, DOWN, DOWN, LEVEL]}
LTX |= {"decoder_base_channels": 16, "encoder_base_channels": 16, "timestep_conditioning": True}
SIZES = {"wan21": {"dim": 8}, "wan22": {}, "ltx": LTX | {"decode_noise_scale": 0.0}}
thorough = pytest.mark.thorough


def on_engines(vae, wait=True):
    return vae_with_engines(vae, Preferences(backend=BACKEND, wait=wait), "9")


def latent(vae, batch, frames, height, width):
    return seeded_tensor((batch, vae.latent_channels, frames, height, width), torch.float32, CPU)


def assert_same(fast, vae, method, *args, **kwargs):
    """Frame by frame, since a wrong cache spoils only those at the start of a chunk."""
    ours, theirs = (getattr(each, method)(*args, **kwargs) for each in (fast, vae))
    report = fast.trt_builder_halves[f"{method[:6]}r"].accelerator.report
    assert_ran_on_plans(report)
    assert not report.notes and not report.block_replays
    assert (ours.shape, ours.device, ours.dtype) == (theirs.shape, theirs.device, theirs.dtype)
    axis = 1 if method.startswith("decode") else 2
    assert max(map(relative_error, ours.unbind(axis), theirs.unbind(axis))) < TOLERANCE


@pytest.fixture
def short_chunks(monkeypatch):
    from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx

    monkeypatch.setattr(ltx, "get_max_chunk_size", lambda device: 32 * 32 * 16 * 9 * (2 if ON_GPU else 4))


def test_one_engine_decodes_any_size_length_batch_and_tile(shared_store):
    vae = seeded_vae("wan21", **SIZES["wan21"])
    fast, first = on_engines(vae, wait=False), latent(vae, 1, 5, 4, 6)
    expected = vae.decode(first)
    assert relative_error(fast.decode(first), expected) < TOLERANCE
    assert len(JOBS.pending(shared_store)) == 1
    finish_builds()
    assert_same(fast, vae, "decode", first)
    with no_tensor_left_to_the_collector():
        assert_same(fast, vae, "decode", latent(vae, 2, 7, 7, 5))
    assert_same(fast, vae, "decode_tiled", latent(vae, 1, 3, 12, 12), tile_x=8, tile_y=8, overlap=4)
    assert not JOBS.pending(shared_store)
    assert relative_error(vae.decode(first), expected) < TOLERANCE
    assert "vae" not in str(node("TensorRTUNetLoader").INPUT_TYPES()["optional"]["engine"][0])


@thorough
@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.parametrize("frames", [1, 4])
def test_decoding(kind, frames, short_chunks):
    vae = seeded_vae(kind, **SIZES[kind])
    (fast := on_engines(vae)).decode(latent(vae, 1, frames, 4, 4))
    assert_same(fast, vae, "decode", latent(vae, 1, frames, 4, 4))


@thorough
@pytest.mark.parametrize("kind", SIZES)
def test_encoding(kind, short_chunks):
    vae = seeded_vae(kind, **SIZES[kind])
    side = 4 * vae.spacial_compression_encode()
    video = seeded_tensor((17 if kind == "ltx" else 9, side, side, 3), torch.float32, CPU).sigmoid()
    (fast := on_engines(vae)).encode(video)
    assert_same(fast, vae, "encode", video)


def test_a_vae_that_has_decoded_is_saved_as_without_us(classic_vram):
    vae = seeded_vae("wan21", **SIZES["wan21"])
    fast, given, file = on_engines(vae), latent(vae, 1, 3, 4, 6), saved_by("VAESave", vae)
    expected, _ = vae.decode(given), fast.decode(given)
    for each in (fast, vae):
        assert relative_error(fast.decode(given), expected) < TOLERANCE
        assert_ran_on_plans(fast.trt_builder_halves["decoder"].accelerator.report)
        assert saved_by("VAESave", each) == file


def test_a_hooked_layer_and_seamless_tiling_are_honoured():
    vae = seeded_vae("wan21", **SIZES["wan21"])
    fast, given = on_engines(vae), latent(vae, 1, 3, 4, 6)
    fast.decode(given)
    before, fast = vae.decode(given), vae_with_engines(vae, Preferences(when_no_engine_fits="use PyTorch"))
    decoder = vae.first_stage_model.decoder
    decoder.middle[0].residual[2].register_forward_hook(lambda layer, inputs, result: -result)
    decoder.upsamples[3].resample[1].padding_mode = "circular"
    assert relative_error(fast.decode(given), vae.decode(given)) < TOLERANCE < relative_error(vae.decode(given), before)
    assert fast.trt_builder_halves["decoder"].accelerator.report.plan_runs


@pytest.mark.thorough
def test_a_length_that_real_calls_find_slower_goes_back_to_pytorch(own_store, monkeypatch):
    def seconds(timeline):
        return [Counter({x: engine_s if x == ENGINE else 0.2 for x in call}) for call in real(timeline)]

    def on_the_engine(frames):
        fast.decode(latent(vae, 1, frames, 4, 6))
        return len(fast.trt_builder_halves["decoder"].accelerator.report.engines)

    real, fast = Timeline.seconds, on_engines(vae := seeded_vae("wan21", **SIZES["wan21"]))
    monkeypatch.setattr(Timeline, "seconds", seconds)
    on_the_engine(5)
    JOBS.cancel_all(own_store)
    rewrite(own_store, *own_store.engines(), speedup=1.4)
    engine_s = 0.3
    assert [on_the_engine(3) for _ in range(6)] == [1, 1, 0, 0, 1, 0]
    engine_s = 0.1
    assert [on_the_engine(5) for _ in range(6)] == [1, 1, 0, 1, 0, 1]
