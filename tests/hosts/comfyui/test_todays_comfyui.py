"""What ComfyUI has gained since 0.33: preferred attentions, the allocation graph, fused operators and formats."""

import json
import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, finish_builds
from safetensors.torch import save_file
from small_models import FLUX, LOADABLE_FLUX, assert_same, noise
from test_int8 import assert_as_near_as_the_host
from workflow import IS_TODAYS, assert_honoured, loader, report, sample
from zoo import ZOO

from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.compiler.tune.speedup import longest
from trt_builder.core.reasons import Code
from trt_builder.graph.block import block_graph
from trt_builder.hosts.comfyui.adapters.vae import vae_with_engines
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.hosts.comfyui.weights.quantizing import format_entry, linear_layers
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime import dispatch
from trt_builder.runtime.block import chunks
from trt_builder.runtime.block import run as traced_run
from trt_builder.runtime.selection import Preferences

pytestmark = [
    pytest.mark.each_comfyui,
    pytest.mark.skipif(not IS_TODAYS, reason="THIS COMFYUI IS NOT TODAY'S, so what that has gained was not tested."),
]
# The kernels of both methods take heads of 128.
WIDE_FLUX = replace(LOADABLE_FLUX, config=LOADABLE_FLUX.config | {"hidden_size": 256, "num_heads": 2})


@pytest.fixture
def kernels(monkeypatch):
    """Counts the calls of comfy-kitchen's attentions. Without a card, one that shows in the image stands in."""
    import comfy_kitchen
    from comfy.ldm.modules import attention

    calls = []

    def sol_attn(q, k, v, tau, scale):
        calls.append(tau)
        return -tau * F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    monkeypatch.setattr(attention.comfy_kitchen, "sol_attn", sol_attn)
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda device: True)
    monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))
    return calls


def prefer(layer, **config):
    layer.comfy_attention.load_state_dict(
        {"config": torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)}
    )


def test_each_block_gets_the_attention_that_its_file_prefers_and_stays_on_plans(kernels):
    WIDE_FLUX.build(model := WIDE_FLUX.load())
    network, fast = model.model.diffusion_model, loader(model)
    without = WIDE_FLUX.sample(fast)
    prefer(network.double_blocks[1], attention="comfy_kitchen_sol", tau=2.0)
    prefer(network.single_blocks[0], attention="comfy_kitchen_sol", tau=3.0)
    expected = WIDE_FLUX.sample(model)
    assert kernels == [2.0, 3.0] * 3
    for _ in range(2):  # With the check, and without.
        assert_honoured(fast, WIDE_FLUX.sample(fast), expected, without)
        assert not report(fast).notes and not report(fast).within_blocks


def test_a_node_goes_before_the_files_preference(kernels):
    from comfy_extras.nodes_model_advanced import ModelAttentionBackend

    WIDE_FLUX.build(model := WIDE_FLUX.load())
    prefer(model.model.diffusion_model.single_blocks[0], attention="comfy_kitchen_sol")
    chosen = ModelAttentionBackend.execute(model, "pytorch attention")[0]
    assert_same(WIDE_FLUX.sample, loader(chosen), chosen)
    assert not kernels


def test_a_unets_preference(model, kernels):
    without = sample(fast := loader(model))
    prefer(model.model.diffusion_model.input_blocks[1][1].transformer_blocks[0].attn1, attention="comfy_kitchen_sol")
    assert_honoured(fast, sample(fast), sample(model), without)
    assert Code.PREFERRED_ATTENTION in report(fast).codes


@pytest.mark.skipif(not ON_GPU, reason="comfy-kitchen's attentions need a GPU.")
@pytest.mark.parametrize("method", ["comfy_kitchen_int8", "comfy_kitchen_sol"])
def test_the_real_kernels_of_a_preference(method):
    WIDE_FLUX.build(model := WIDE_FLUX.load(torch.bfloat16))
    for block in model.model.diffusion_model.single_blocks:
        prefer(block, attention=method)
        assert block.comfy_attention.function
    fast = loader(model)
    for _ in range(3):
        assert_same(WIDE_FLUX.sample, fast, model, width=512, height=512)
    assert not report(fast).within_blocks


def test_the_sparse_attention_node_leaves_a_unet_dense_and_on_plans(model):
    from comfy_extras.nodes_sparse_attention import BlockSparseAttention

    sparse = BlockSparseAttention.execute(model, {"selection": "sol-attn", "tau": 1.3}, 0.0, 1.0, min_tokens=0)[0]
    assert_same(sample, loader(sparse), sparse)


def test_a_file_in_w6a8(either_vram, tmp_path, bound):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    network, layout = WIDE_FLUX.load(torch.bfloat16).model.diffusion_model.cpu(), QUANT_ALGOS["w6a8_int8"]
    tensors = network.state_dict()
    for path, layer in (each for each in linear_layers(network).items() if "linear" in each[0]):
        packed = QuantizedTensor.from_float(layer.weight, layout["comfy_tensor_layout"], bits=6)
        tensors |= packed.state_dict(f"{path}.weight") | {f"{path}.comfy_quant": format_entry(format="w6a8_int8")}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "w6a8.safetensors")
    WIDE_FLUX.build(model := load_diffusion_model(tmp_path / "w6a8.safetensors"))
    assert model.model.diffusion_model.single_blocks[0].linear1.quant_format == "w6a8_int8"
    assert_as_near_as_the_host(WIDE_FLUX.sample, fast := loader(model), model)
    assert bound["linear1.weight"] == torch.uint8 and not report(fast).within_blocks


def test_a_block_that_writes_into_its_input_only_outside_training_does_so_on_plans():
    flux3 = ZOO["Flux 3"]
    model, same = flux3.load(), []
    flux3.sample(fast := loader(model, "build in background"))
    finish_builds()
    model.model.diffusion_model.single_blocks[1].register_forward_hook(lambda _, given, x: same.append(x is given[0]))
    assert_same(flux3.sample, fast, model)
    assert same == [True] * 4


@pytest.mark.parametrize("name", ["Qwen-Image 2.1", "Qwen-Image 2.1 editing"])
def test_the_prompts_keys_that_the_host_keeps_in_pages_of_their_own_reach_the_plans(name, dynamic_vram, monkeypatch):
    from comfy.ldm.qwen_image21.model import PrefixCache

    qwen, filled, finish = replace(ZOO[name], cfg=3.0), [], PrefixCache.finish
    monkeypatch.setattr(PrefixCache, "finish", lambda *given: filled.append(1) or finish(*given))
    qwen.sample(fast := loader(model := qwen.load(), "build in background"))
    finish_builds()
    for tokens in (12, 12), (12, 12), (20, 20):
        filled.clear()
        assert_same(lambda each, tokens=tokens: qwen.sample(each, tokens), fast, model)
        assert model.is_dynamic() and len(filled) == 2


def test_the_tuners_verdict_goes_by_a_step_and_not_by_the_prompts_own_pass(own_store):
    qwen = ZOO["Qwen-Image 2.1"]
    qwen.sample(loader(qwen.load(), "build in background"))
    finish_builds()
    traces = [(each, block_graph(each.graph)) for each in own_store.open(own_store.names()[0]).traces]
    attends = [any(call.heads for call in graph.calls) for _, graph in traces]
    assert attends[0] is False and len({each.kind for each, _ in traces}) == 1
    for order in (traces, traces[::-1]):
        assert longest(order) == [traces[attends.index(True)]]


def test_flux_2s_vae_runs_on_plans_in_place_of_its_fused_path(monkeypatch):
    from comfy.ldm.modules.diffusionmodules import model as ldm

    if not ON_GPU:
        monkeypatch.setattr(ldm, "fused_norm_served", lambda device, dtype: True)
        monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))
    vae, fused, forward = seeded_vae("flux2"), [], ldm.Decoder.forward_fused
    fast, latent = vae_with_engines(vae, Preferences(wait=True), "9"), noise(1, 128, 3, 4)
    assert relative_error(fast.decode(latent), vae.decode(latent)) < LATENT_TOLERANCE
    decoder = fast.trt_builder_halves["decoder"].accelerator
    runs = decoder.report.plan_runs
    assert runs >= sum(type(layer) is ldm.ResnetBlock for layer in vae.first_stage_model.decoder.modules())
    assert not decoder.report.notes and not decoder.report.pytorch
    monkeypatch.setattr(ldm.Decoder, "forward_fused", lambda *args: fused.append(1) or forward(*args))
    vae.decode(latent)
    assert fused == [1]


def test_qwen_image_2_1s_vae_is_traced_once_though_the_host_takes_large_images_in_strips(own_store, monkeypatch):
    from comfy.ldm.wan import vae2_2

    taken, run = [], chunks.Chunks.run
    monkeypatch.setattr(vae2_2, "STRIP_ELEMS", 1 << 20)
    monkeypatch.setattr(chunks, "MAX_BYTES", 1 << 24)
    monkeypatch.setattr(chunks, "STRIP_BYTES", 1 << 21)
    monkeypatch.setattr(chunks.Chunks, "run", lambda own, *given: taken.append(own.axes.halo) or run(own, *given))
    vae, small = seeded_vae("qwen21", dim=8, dec_dim=8), noise(1, 64, 4, 6)
    (fast := vae_with_engines(vae, Preferences(wait=True), "9")).decode(small)
    traces, large = own_store.engines()[0].traces, noise(1, 64, 66, 64)
    assert 16 * 256 * large[0, 0].numel() > vae2_2.STRIP_ELEMS
    for latent in (small, large):
        assert relative_error(fast.decode(latent), vae.decode(latent)) < LATENT_TOLERANCE
        assert_ran_on_plans(found := fast.trt_builder_halves["decoder"].accelerator.report)
        assert not (found.left_out or found.notes or found.within_blocks) and own_store.engines()[0].traces == traces
    assert set(taken) == {1, 2} and vae2_2.STRIP_ELEMS == 1 << 20


def test_the_clone_of_a_vae_is_the_hosts_own():
    vae = seeded_vae("qwen21", dim=8, dec_dim=8)
    assert vae_with_engines(vae, Preferences(), "9").clone().first_stage_model is vae.first_stage_model


class Recorded:
    """As the library behind comfy-aimdo's allocation graph, which needs NVIDIA's driver. It notes what it is told."""

    def __init__(self):
        self.is_paused, self.depth = False, 0

    def malloc_graph_create(self, *args):
        self.depth = 1
        return 1

    def malloc_graph_push(self, handle, name):
        self.depth += 1
        return name is not None or self.depth == 1

    def malloc_graph_pop(self, handle):
        self.depth -= 1
        return not self.is_paused

    def malloc_graph_abort(self, handle):
        self.depth = 0
        return True

    def malloc_graph_pause(self, handle, paused, sync):
        self.is_paused = paused
        return True

    def __getattr__(self, name):
        return lambda *args: 0


@pytest.fixture
def graph(monkeypatch):
    from comfy import model_management, model_prefetch
    from comfy_aimdo import control

    if ON_GPU:
        pytest.skip("The real allocation graph is tested instead.")
    stream = type("Stream", (), {"cuda_stream": 0, "device": torch.device("cpu")})
    monkeypatch.setattr(control, "lib", recorded := Recorded())
    monkeypatch.setattr(control, "get_devctx", lambda index: None)
    monkeypatch.setattr(model_prefetch, "malloc_graph_enabled", lambda device: True)
    monkeypatch.setattr(model_management, "current_stream", lambda device: stream)
    yield recorded
    model_prefetch.cleanup_prefetch_queues()


def test_plans_run_while_the_allocation_graph_is_paused_and_the_hosts_pauses_hold(graph, monkeypatch):
    qwen, ours, theirs = ZOO["Qwen-Image 2.1"], [], []
    model, compute = qwen.load(), dispatch.Dispatch._compute
    block = model.model.diffusion_model.transformer_blocks[0]
    block.register_forward_hook(lambda *_: theirs.append(graph.is_paused))
    monkeypatch.setattr(dispatch.Dispatch, "_compute", lambda *given: ours.append(graph.is_paused) or compute(*given))
    qwen.sample(fast := loader(model, "build in background"))
    finish_builds()
    assert_same(qwen.sample, fast, model)
    assert ours and all(ours)
    assert theirs == [True, False, False] * 3  # The host pauses for the prompt's tokens, in the first step.


def test_an_image_that_is_made_again_finds_no_allocation_graph_open(graph, monkeypatch):
    h3 = ZOO["MiniMax H3"]
    expected, fast = h3.sample(model := h3.load()), loader(model, "build in background")
    accelerator, failures = fast.get_attachment("trt_builder"), [torch.OutOfMemoryError()]

    def run_out(*_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(type(accelerator), "holds_memory", True)
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
    monkeypatch.setattr("comfy.model_management.reset_cast_buffers", lambda: None)
    model.model.diffusion_model.final_layer.register_forward_hook(run_out)
    assert relative_error(h3.sample(fast), expected) < LATENT_TOLERANCE and not failures


@pytest.mark.skipif(not ON_GPU, reason="The allocation graph needs a GPU.")
@pytest.mark.parametrize("name", ["Flux 3", "LTX-2", "MiniMax H3", "Qwen-Image 2.1"])
def test_no_tensor_of_ours_outlives_its_scope_and_no_step_breaks_the_graph(name, dynamic_vram, caplog):
    architecture = ZOO[name]
    architecture.sample(fast := loader(model := architecture.load(), "build in background"))
    finish_builds()
    with caplog.at_level(logging.INFO):
        for _ in range(5):  # With the check, without graphs, as they are captured, and with them.
            actual = architecture.sample(fast)
        assert relative_error(actual, architecture.sample(model)) < LATENT_TOLERANCE
    *ours, theirs = [each.args for each in caplog.records if "graph breaks" in each.msg]
    assert_ran_on_plans(report(fast))
    assert len(ours) == 5 and all(breaks <= theirs[0] and rogues <= theirs[1] for breaks, rogues in ours)


def test_blocks_that_the_host_captures_by_itself_stay_its_own(monkeypatch):
    FLUX.build(model := FLUX.load())
    monkeypatch.setattr(traced_run, "is_capturing", lambda device: True)
    assert relative_error(FLUX.sample(fast := loader(model, "use PyTorch")), FLUX.sample(model)) < LATENT_TOLERANCE
    assert not report(fast).plan_runs and Code.HOST_CAPTURES in report(fast).codes


@pytest.mark.skipif(not ON_GPU, reason="A CUDA graph needs a GPU.")
def test_plans_run_beside_a_block_that_is_really_captured(classic_vram):
    def captured(given, block):
        """With the calls that comfy/model_prefetch.py makes."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            block["original_block"](given | {"img": given["img"].clone()})
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = block["original_block"](given | {"img": given["img"].clone()})["img"]
        graph.replay()
        copy = result.clone()
        torch.cuda.synchronize()
        return {"img": copy}

    FLUX.build(model := FLUX.load())
    (fast := loader(model).clone()).set_model_patch_replace(captured, "dit", "single_block", 1)
    assert relative_error(FLUX.sample(fast), FLUX.sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert Code.HOST_CAPTURES in report(fast).codes
