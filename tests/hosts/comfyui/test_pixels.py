"""A VAE's pixels on their way to the card and from it, and the room that it needs there."""

import functools

import pytest
import torch
from machine import CALL_TOLERANCE, DEVICE, assert_ran_on_plans
from small_models import FLUX
from test_block_features import timed_at
from workflow import CPU, loader, report, vae_loader

from trt_builder.bench.fixtures.comfyui_stages import STAGES
from trt_builder.hosts.comfyui.adapters import pixels
from trt_builder.hosts.comfyui.adapters.obstacles import KEY
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seeded_tensor

LATENT = seeded_tensor((1, 4, 4, 6), torch.float32, CPU)


through_the_loader = functools.partial(vae_loader, when_no_engine_fits="use PyTorch")


@pytest.fixture
def prepared(monkeypatch):
    """What each encoding has made of its pixels."""
    found, prepare = [], pixels._prepared
    monkeypatch.setattr(pixels, "_prepared", lambda *given: found.append(prepare(*given)) or found[-1])
    monkeypatch.setattr(pixels, "_PIECE_BYTES", 5000)
    return found


@pytest.mark.each_comfyui
@pytest.mark.parametrize(
    ("name", "size"),
    [("", (1, 35, 50, 4)), ("", (2, 16, 16, 3)), ("h3-vae", (5, 32, 48, 3)), ("ltx25-vae", (9, 64, 64, 3))],
)
def test_pixels_that_go_to_the_card_in_pieces_give_the_hosts_latent(own_store, vae, prepared, tmp_path, name, size):
    plain = STAGES[name].loaded(tmp_path / "vae.safetensors", True) if name else vae
    image = (original := seeded_tensor(size, torch.float32, CPU).sigmoid()).clone()
    latents = [torch.manual_seed(0) and each.encode(image) for each in (through_the_loader(plain), plain)]
    assert relative_error(*latents) < CALL_TOLERANCE / 10 and torch.equal(image, original)
    assert [(each.device.type, each.dtype) for each in prepared] == [(DEVICE.type, plain.vae_dtype)]


def test_a_video_that_would_crowd_the_card_stays_in_ram(own_store, vae, prepared, monkeypatch):
    monkeypatch.setattr(pixels, "_MOST_OF_FREE", 0)
    monkeypatch.setattr(vae, "vae_dtype", torch.float16)
    image = seeded_tensor((1, 3, 16, 16), torch.float32, CPU)
    result = pixels._prepared(vae, vae.process_input, image)
    assert result.dtype == torch.float32 and torch.equal(result, 2 * image - 1)


def test_a_nodes_own_preparation_gets_the_whole_image_in_ram(own_store, vae, prepared):
    fast, given = through_the_loader(vae), []
    fast.process_input = lambda image: given.append(image) or image - image.mean()
    fast.encode(seeded_tensor((1, 32, 48, 3), torch.float32, CPU))
    assert [(each.shape, each.device) for each in given] == [((1, 3, 32, 48), CPU)] and not prepared


def test_a_vae_of_no_family_finishes_on_the_card_too(own_store, tmp_path, monkeypatch):
    plain, brought = STAGES["ltx25-vae"].loaded(tmp_path / "vae.safetensors", True), []
    monkeypatch.setattr(pixels, "downloaded", lambda x, device: brought.append(x.device.type) or x.to(device))
    decode, sizes = STAGES["ltx25-vae"].runs["decode"]
    assert torch.equal(decode(through_the_loader(plain), sizes[0]), decode(plain, sizes[0]))
    assert brought == [DEVICE.type]


def test_after_a_full_card_the_tiles_and_the_result_stay_in_ram(own_store, vae, monkeypatch):
    import comfy.utils

    def full(*args, **kwargs):
        monkeypatch.setattr(fast.first_stage_model, "decode", decode)
        raise torch.OutOfMemoryError

    fast, devices, tiled = through_the_loader(vae), set(), comfy.utils.tiled_scale
    decode, fast.output_device = fast.first_stage_model.decode, torch.device("cpu", 0)
    monkeypatch.setattr(fast.first_stage_model, "decode", full)
    monkeypatch.setattr(comfy.utils, "tiled_scale", lambda *x, **y: devices.add(y["output_device"]) or tiled(*x, **y))
    monkeypatch.setattr(pixels, "downloaded", lambda x, device: devices.add(fast.output_device) or x)
    assert fast.decode(LATENT).shape == (1, 32, 48, 3) and devices == {fast.output_device} != {fast.device}


def test_a_models_graphs_give_way_to_a_vae_after_a_new_prompt_or_if_that_lacks_room(vae, monkeypatch):
    timed_at(monkeypatch, 0, launch_ms=1e6)
    FLUX.build(model := FLUX.load())
    fast, decoder = loader(model), through_the_loader(vae)
    FLUX.sample(fast)
    assert_ran_on_plans(report(fast))
    assert fast.get_attachment(KEY).holds_memory
    decoder.decode(LATENT)
    assert not fast.get_attachment(KEY).holds_memory
    FLUX.sample(fast)
    decoder.decode(LATENT)
    assert fast.get_attachment(KEY).holds_memory
    decoder.memory_used_decode = lambda *_: 2 * vae.patcher.get_free_memory(vae.device)
    monkeypatch.setattr("comfy.model_management.free_memory", lambda *_, **__: [])  # As under dynamic VRAM.
    decoder.decode(LATENT)
    assert not fast.get_attachment(KEY).holds_memory
    FLUX.sample(fast)
    assert report(fast).block_replays
