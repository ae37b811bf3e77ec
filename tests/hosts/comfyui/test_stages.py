"""Text and image encoders, upscalers, and the VAEs that no family knows, through TensorRT Loader."""

import copy
import gc
import json
import weakref
from collections import Counter

import pytest
import torch
from machine import CALL_TOLERANCE, assert_ran_on_plans, finish_builds, rewrite
from test_block_features import timed_at
from test_dynamic_vram import whole_loads
from workflow import CPU, node

from trt_builder.bench.fixtures.comfyui_stages import STAGES
from trt_builder.bench.fixtures.quantised_files import in_scaled_fp8, with_int8_blocks
from trt_builder.core.reasons import Code
from trt_builder.cuda.timeline import ENGINE, Timeline
from trt_builder.graph.block import block_graph
from trt_builder.hosts.comfyui.adapters.any_network import has_a_loader
from trt_builder.hosts.comfyui.adapters.holders import stages_of
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.hosts.comfyui.weights.allocation_graph import end_node
from trt_builder.models.accuracy import LIMIT, relative_error
from trt_builder.runtime.block import chunks
from trt_builder.runtime.block.check import BlockCheck
from trt_builder.runtime.executor import Executor
from trt_builder.runtime.preloading import wait_for_loads
from trt_builder.service import orders
from trt_builder.service.jobs import JOBS
from trt_builder.weights.seeded import seeded_tensor

SLOW = {"h3-audio-vae", "ltx25-vae", "qwen3-8b", "qwen3-32b", "gemma3-12b"}
ENCODE, UPSCALE = STAGES["qwen3-4b"].runs["encode"][0], STAGES["esrgan"].runs["upscale"][0]


def loader(holder, wait=True):
    return node("TensorRTLoader").load(holder, wait=wait, node_id="9")[0]


def report(fast, use=""):
    stages = stages_of(fast)
    return stages.get(use, next(iter(stages.values()))).accelerator.report


def assert_same(run, fast, holder, size, use="", tolerance=CALL_TOLERANCE):
    actual = run(fast, size)
    assert_ran_on_plans(report(fast, use))
    assert not report(fast, use).left_out, str(report(fast, use))
    assert relative_error(actual, run(holder, size)) < tolerance
    return actual


@pytest.fixture
def load(tmp_path):
    return lambda name, *stored: STAGES[name].loaded(tmp_path / f"{name}.safetensors", True, *stored)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x in SLOW)) for x in STAGES if x != "qwen21-vae"]
)
def test_each_at_two_sizes(name, load):
    fast = loader(holder := load(name))
    tolerance = LIMIT if name == "gemma3-12b" else CALL_TOLERANCE  # Its norms add 1 to their weights in 16 bits.
    for use, (run, sizes) in STAGES[name].runs.items():
        for size in sizes[:2]:
            assert_same(run, fast, holder, size, use, tolerance)
            assert not any(x.endswith("DenseReluDense") for some in report(fast).eager_work.values() for x in some)
    assert has_a_loader(fast) and not has_a_loader(holder)


@pytest.mark.each_comfyui
@pytest.mark.parametrize(
    ("name", "stored"), [("qwen3-4b", in_scaled_fp8), ("qwen3-4b", with_int8_blocks), ("h3-vae", with_int8_blocks)]
)
def test_files_in_8_bits_under_dynamic_vram(dynamic_vram, load, name, stored):
    use, (run, sizes) = next(iter(STAGES[name].runs.items()))
    assert_same(run, loader(holder := load(name, stored)), holder, sizes[0], use, tolerance=0.02)


def test_a_lora_before_or_after_the_loader_needs_no_other_engine(either_vram, load, shared_store):
    import comfy.sd

    def with_lora(clip):
        path = "text_encoders.qwen3_4b.transformer.model.layers.0.mlp.up_proj"
        factors = {"up": (128, 4), "down": (4, 64)}
        lora = {f"{path}.lora_{name}.weight": seeded_tensor(size, torch.float32, CPU) for name, size in factors.items()}
        return comfy.sd.load_lora_for_models(None, clip, lora, 0, 0.2)[1]

    plain = assert_same(ENCODE, fast := loader(clip := load("qwen3-4b")), clip, (9,))
    engines = shared_store.names()
    for each in (with_lora(fast), loader(with_lora(clip)), loader(with_lora(fast))):
        assert relative_error(assert_same(ENCODE, each, with_lora(clip), (9,), tolerance=0.01), plain) > 0.1
    assert relative_error(ENCODE(fast, (9,)), plain) < CALL_TOLERANCE and shared_store.names() == engines


def test_a_hook_in_a_text_encoder_runs(load):
    fast, calls = loader(clip := load("qwen3-4b")), []
    ENCODE(fast, (9,))
    layer = clip.cond_stage_model.qwen3_4b.transformer.model.layers[0].post_attention_layernorm
    layer.register_forward_hook(lambda layer, given, result: calls.append(1) or 2 * result)
    ENCODE(fast, (9,))
    calls.clear()
    assert_same(ENCODE, fast, clip, (9,))
    assert len(calls) == 2


def test_the_network_is_left_as_it_was_and_goes_with_its_holders(classic_vram, load):
    import comfy.model_management

    fast = loader(holder := load("esrgan"))
    UPSCALE(holder, (12, 16))
    comfy.model_management.unload_all_models()
    attributes = [set(vars(layer)) for layer in holder.model.modules()][1:]
    assert_same(UPSCALE, fast, holder, (12, 16))
    assert type(copy.deepcopy(fast.model)) is type(holder.model) and isinstance(fast.model, type(holder.model))
    comfy.model_management.unload_all_models()
    assert [set(vars(layer)) for layer in holder.model.modules()][1:] == attributes
    assert all(weight.is_contiguous() for weight in holder.model.parameters())
    alive = weakref.ref(holder.model)
    del fast, holder
    gc.collect()
    assert alive() is None


def test_plans_read_weights_that_the_hosts_block_has_laid_out_anew(classic_vram, load, monkeypatch):
    """On a card, H3's encoder does so whenever it runs, as it does for a check or beside the tuner's plans."""
    fast, check = loader(holder := load("ltx-upscaler")), BlockCheck.__init__
    run, sizes = STAGES["ltx-upscaler"].runs["upscale"]

    def turning(own, binding, *given, **named):
        check(own, binding, *given, **named)
        for weight in (each for each in binding.root.parameters() if each.ndim == 5):
            weight.data = weight.data.contiguous(memory_format=torch.channels_last_3d)
            turned.append(weight)

    turned = []
    monkeypatch.setattr(BlockCheck, "__init__", turning)
    assert_same(run, fast, holder, sizes[0])
    assert turned


def test_host_code_that_needs_the_channels_first_gets_them(load):
    fast = loader(holder := load("esrgan"))
    trunk = holder.model.model[1].sub
    trunk[-1].register_forward_pre_hook(lambda layer, given: given[0].view(-1).view(given[0].shape))
    expected = holder(image := seeded_tensor((1, 3, 12, 16), torch.float32, CPU))
    for _ in range(2):
        assert relative_error(fast(image), expected) < CALL_TOLERANCE
        assert Code.BLOCKS_SET_ASIDE in report(fast).codes


def test_an_engine_is_used_only_once_it_is_known_to_be_faster(load, own_store, monkeypatch):
    fast = loader(holder := load("clip-vision"), wait=False)
    run = STAGES["clip-vision"].runs["encode"][0]
    run(fast, (1,))
    assert Code.BEING_BUILT in report(fast).codes
    finish_builds()
    monkeypatch.setattr(orders.Target, "tune_if_needed", lambda target, engine: engine.speedup is None)
    run(fast, (1,))
    assert report(fast).codes == {Code.BEING_TIMED}
    (engine,) = own_store.engines()
    rewrite(own_store, engine, speedup=0.7)
    run(fast, (3,))
    assert report(fast).codes == {Code.ENGINE_SLOWER} and not JOBS.pending(own_store)
    rewrite(own_store, engine, speedup=1.4)
    assert_same(run, fast, holder, (1,))


@pytest.mark.parametrize(
    ("engine_s", "pytorch_s", "expected"),
    [(0.1, 0.2, [1, 1, 0, 1, 0, 1]), (0.3, 0.2, [1, 1, 0, 0, 1, 0]), (3.0, 4.0, [1] * 6)],
    ids=["faster", "bound by Python", "long"],
)
def test_real_calls_have_the_last_word(load, own_store, monkeypatch, engine_s, pytorch_s, expected):
    def seconds(timeline):
        return [Counter({x: engine_s if x == ENGINE else pytorch_s for x in call}) for call in real(timeline)]

    real, run = Timeline.seconds, STAGES["clip-vision"].runs["encode"][0]
    monkeypatch.setattr(Timeline, "seconds", seconds)
    run(fast := loader(load("clip-vision")), (1,))
    JOBS.cancel_all(own_store)
    rewrite(own_store, *own_store.engines(), speedup=1.4)
    assert [(run(fast, (1,)), len(report(fast).engines))[1] for _ in expected] == expected


def test_layers_that_keep_state_in_a_table_stay_the_hosts(own_store):
    """The layers of LTX's encoder keep frames in tables of their own, which only its family knows of."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import ResnetBlock3D
    from comfy.model_patcher import ModelPatcher

    from trt_builder.hosts.comfyui.adapters.stage import Stage
    from trt_builder.runtime.selection import Preferences
    from trt_builder.weights.seeded import seed_weights

    network = seed_weights(torch.nn.Sequential(*(ResnetBlock3D(3, 8, norm_layer="pixel_norm") for _ in "ab")), CPU)
    chunks, patcher = seeded_tensor((3, 1, 8, 2, 4, 4), torch.float32, CPU), ModelPatcher(network, CPU, CPU)
    expected = list(map(copy.deepcopy(network), chunks))
    first, *later = (Stage(patcher, network, "encoder", torch.float32, Preferences(wait=True)) for _ in chunks)
    for stage, chunk, result in zip((first, *later), chunks, expected, strict=True):
        with stage.accelerator.image():
            assert relative_error(stage.run(network, chunk), result) < CALL_TOLERANCE
    assert Code.KEEPS_STATE in first.accelerator.report.codes and len(own_store.names()) == 1


@pytest.mark.parametrize("named", ["posix:DirEntry", "comfy.__main__:Layer"])
def test_a_manifest_that_names_another_class_is_damaged(load, own_store, named):
    ENCODE(loader(load("qwen3-4b")), (9,))
    (file,) = own_store.home.glob("engines/*/manifest.json")
    manifest = json.loads(file.read_bytes())
    del manifest["checksum"]
    manifest["spec"]["architecture"]["config"]["structure"][0]["layers"]["class"] = named
    file.write_text(json.dumps(manifest))
    assert named in str(own_store.summaries()[1])


def test_what_has_no_engine_of_its_own_passes_through():
    import comfy.controlnet

    for given in (comfy.controlnet.ControlNet(), 7):
        assert loader(given) is given and "loader of its model" in text_of("9")


def test_it_takes_a_model_too(model):
    from workflow import report, sample

    sample(fast := loader(model))
    assert_ran_on_plans(report(fast))


@pytest.mark.each_comfyui
def test_the_blocks_stay_bound_from_one_prompt_to_the_next(either_vram, load):
    fast = loader(load("qwen3-4b"))
    bindings, bound = next(iter(stages_of(fast).values())).accelerator.network.executor.bindings, []
    for tokens in (9, 14, 10, 11):
        ENCODE(fast, (tokens,))
        end_node()
        bound.append(list(bindings.values()))
    assert_ran_on_plans(report(fast))
    assert bound[-1] and bound[-1] == bound[-2]


@pytest.mark.each_comfyui
@pytest.mark.parametrize("name", ["qwen3-4b", "ltx-upscaler", "h3-vae"])
def test_the_host_walks_over_a_stages_layers_once(dynamic_vram, load, monkeypatch, name):
    use, (run, sizes) = next(iter(STAGES[name].runs.items()))
    expected = run(holder := load(name), sizes[0])
    run(fast := loader(holder), sizes[0])
    run(fast, sizes[0])
    lists = whole_loads(getattr(holder, "patcher", holder), monkeypatch)
    for _ in range(2):
        end_node()
        assert relative_error(run(fast, sizes[0]), expected) < CALL_TOLERANCE
        assert_ran_on_plans(report(fast, use))
    assert not lists
    assert torch.equal(run(holder, sizes[0]), expected) and len(lists) == 1


@pytest.mark.each_comfyui
def test_short_blocks_share_a_graph_that_ends_with_the_call(either_vram, load, monkeypatch):
    timed_at(monkeypatch, 0, launch_ms=1e6)
    fast, captured, capture = loader(clip := load("qwen3-4b")), [], Executor._capture
    ENCODE(fast, (9,))
    monkeypatch.setattr(Executor, "_capture", lambda *given: captured.append(1) or capture(*given))
    monkeypatch.setattr("trt_builder.runtime.block.replays._REPLAYS_TO_A_CAPTURE", 1)
    for tokens in (9, 14, 14):
        assert_same(ENCODE, fast, clip, (tokens,))
        assert report(fast).block_replays == 3
        assert not stages_of(fast)["encode_token_weights"].accelerator.holds_memory
    assert len(captured) == 3


def test_a_stage_stays_bound_for_the_next_loader_and_goes_with_its_file(dynamic_vram, load):
    def network_of(holder):
        return stages_of(holder)["encode_token_weights"].accelerator.network

    ENCODE(fast := loader(clip := load("qwen3-4b")), (9,))
    network, model = weakref.ref(network_of(fast)), weakref.ref(clip.patcher.model)
    wait_for_loads()
    del fast
    gc.collect()
    assert network_of(loader(clip)) is network()
    wait_for_loads()
    del clip
    gc.collect()
    assert model() is None


def test_code_that_goes_through_a_video_in_slices_is_traced_once_for_all_sizes(load, own_store, monkeypatch):
    from comfy.ldm.lightricks.vae import na_diffusion_decoder as decoder

    stage, checked, check = STAGES["ltx25-vae"], [], BlockCheck.__init__
    monkeypatch.setitem(stage.narrowed[f"{decoder.__name__}:NADiffusionDecoder"], "stage_depths", (0, 0, 0, 0, 2))
    monkeypatch.setattr(decoder, "MLP_TOKEN_CHUNK", 1000)
    monkeypatch.setattr(chunks, "MAX_BYTES", 100_000)
    monkeypatch.setattr(BlockCheck, "__init__", lambda *a, **k: checked.append(a[2].sizes[:4]) or check(*a, **k))
    fast, decode = loader(vae := load("ltx25-vae")), stage.runs["decode"][0]
    assert_same(decode, fast, vae, (2, 2, 3), "decode")
    assert checked[-1][:3] == (1, 9, 16) and checked[-1][3] < 24
    engines = own_store.engines()
    assert_same(decode, fast, vae, (3, 3, 2), "decode")
    assert own_store.engines() == engines
    parts = (part for engine in engines for trace in engine.traces for part in block_graph(trace.graph).parts.values())
    (attention,) = (part for part in parts if not part.takes_plans)
    assert attention.fused and not any(choice.uncompiled for engine in engines for choice in engine.choices)
