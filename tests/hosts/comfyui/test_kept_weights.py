"""On a small card, weights with their LoRAs merged are kept in RAM, within ComfyUI's budget."""

from types import SimpleNamespace

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from small_models import LOADABLE_WAN as WAN
from small_models import block_lora, with_block_lora
from test_dynamic_vram import files, hold_to  # noqa: F401
from workflow import loader, report

from trt_builder.core.overrides import replaced
from trt_builder.hosts.comfyui.weights import pinned
from trt_builder.hosts.comfyui.weights.loras import Merger
from trt_builder.hosts.comfyui.weights.travelling import TravellingLayers
from trt_builder.models.accuracy import relative_error
from trt_builder.weights import kept


@pytest.fixture(autouse=True)
def with_ram_to_spare(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 40, total=1 << 40))
    monkeypatch.setattr(kept, "_PAYBACK_USES", 1e9)


@pytest.fixture
def casts(monkeypatch):
    """The layers that travel by the host's own cast."""
    real, found = TravellingLayers._by_the_host, []
    monkeypatch.setattr(TravellingLayers, "_by_the_host", lambda *given: found.extend(given[1]) or real(*given))
    return found


@pytest.fixture
def small_card(dynamic_vram, files, monkeypatch):  # noqa: F811
    def load():
        WAN.build(model := files(WAN.name))
        WAN.sample(model)
        hold_to(model, 0.5, monkeypatch)
        return model

    return load


def as_the_host(fast, model, **request):
    actual = WAN.sample(fast, **request)
    assert_ran_on_plans(report(fast))
    assert not report(fast).notes and relative_error(actual, WAN.sample(model)) < LATENT_TOLERANCE
    return actual


def with_dora(model, strength=1.0):
    import comfy.sd

    tensors = block_lora(model)
    ups = {key.removesuffix("lora_up.weight"): x for key, x in tensors.items() if key.endswith("lora_up.weight")}
    scales = {f"{name}dora_scale": torch.ones(len(up), 1) for name, up in ups.items()}
    return comfy.sd.load_lora_for_models(model, None, tensors | scales, strength, 0)[0]


def merged(layers):
    return [layer for layer in layers if layer.weight_lowvram_function]


@pytest.mark.each_comfyui
@pytest.mark.parametrize("lora", [with_block_lora, with_dora])
def test_a_lora_is_merged_twice_and_the_next_one_once(small_card, casts, lora):
    model = small_card()
    for with_it, merges in ((first := lora(model), 2), (first, 0), (lora(model, -0.5), 1)):
        casts.clear()
        as_the_host(fast := loader(with_it), with_it)
        assert report(fast).streamed and len(merged(casts)) == merges * len(set(merged(casts))) >= merges
    as_the_host(loader(model), model)


def test_kept_weights_give_the_same_image_and_count_as_the_hosts_pinned_memory(small_card, monkeypatch):
    from comfy import model_management

    fast = loader(model := with_block_lora(small_card()))
    with monkeypatch.context() as patch:
        patch.setattr(pinned, "_has_room", lambda size: False)
        expected, before = as_the_host(fast, model), model_management.TOTAL_PINNED_MEMORY
    assert torch.equal(WAN.sample(fast), expected) and torch.equal(WAN.sample(fast), expected)
    copies = [vars(layer)[pinned.KEPT] for layer in model.model.modules() if pinned.KEPT in vars(layer)]
    assert model_management.TOTAL_PINNED_MEMORY - before == sum(len(each.memory) for each in copies) > 0
    model.unpin_all_weights()
    assert all(each.memory is None for each in copies) and torch.equal(WAN.sample(fast), expected)


@pytest.mark.parametrize("lack", ["pinned memory", "RAM", "gain"])
def test_where_keeping_has_no_room_or_no_gain_they_are_merged_as_they_arrive(small_card, casts, lack):
    from comfy import model_management

    fast = loader(model := with_block_lora(small_card()))
    owner, changes = {
        "pinned memory": (model_management, {"MAX_PINNED_MEMORY": model_management.TOTAL_PINNED_MEMORY}),
        "RAM": (pinned, {"_LEAST_FREE": 1 << 41}),
        "gain": (kept, {"_PAYBACK_USES": 0}),
    }[lack]
    with replaced(owner, **changes):
        as_the_host(fast, model)
    layers = set(merged(casts))
    with_copies = [layer for layer in layers if vars(layer)[pinned.KEPT].memory is not None]
    assert len(layers) > 2 and len(with_copies) == (lack == "gain")  # The first is what measures the price.


def test_two_experts_in_turn_each_keep_their_own(small_card, casts):
    experts = [with_block_lora(small_card(), strength) for strength in (1.0, -1.0)]
    loaders = list(map(loader, experts))
    first = list(map(as_the_host, loaders, experts))
    casts.clear()
    assert all(map(torch.equal, map(as_the_host, loaders, experts), first)) and not merged(casts)
    assert relative_error(*first) > 2 * LATENT_TOLERANCE


@pytest.mark.parametrize("has_a_callback", [False, True])
def test_without_dynamic_vram_they_are_kept_for_an_image_in_which_only_the_host_runs(
    classic_vram,
    files,  # noqa: F811
    monkeypatch,
    has_a_callback,
):
    from comfy import model_management

    if not ON_GPU:
        registry = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: registry)
        monkeypatch.setattr(model_management, "MAX_PINNED_MEMORY", 1 << 40)
    WAN.build(model := files(WAN.name))
    partly, merge, merges = type(model).partially_load, Merger.merge, []
    monkeypatch.setattr(
        type(model), "partially_load", lambda self, to, _=0, **rest: partly(self, to, self.model_size() // 8, **rest)
    )
    monkeypatch.setattr(Merger, "merge", lambda *given: merges.append(given[2][0].key) or merge(*given))
    before, fast = model_management.TOTAL_PINNED_MEMORY, loader(model := with_block_lora(model))
    for _ in range(2):
        merges.clear()
        WAN.sample(fast, on_step=(lambda step: None) if has_a_callback else None)
    assert len(merges) == len(set(merges)) * (3 if has_a_callback else 1) > 0
    as_the_host(fast, model)
    model_management.unload_all_models()
    assert before == model_management.TOTAL_PINNED_MEMORY


@pytest.mark.parametrize(("free_gib", "has_room"), [(64, True), (1, False)])
def test_the_host_says_how_much_ram_is_free(monkeypatch, free_gib, has_room):
    monkeypatch.setattr("comfy.model_management.MAX_PINNED_MEMORY", 1 << 40)
    monkeypatch.setattr("comfy.model_management.get_free_memory", lambda device: free_gib << 30)
    assert pinned._has_room(1 << 20) == has_room
