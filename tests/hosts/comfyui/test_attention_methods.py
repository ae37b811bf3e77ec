"""8-bit and sparse attention within the engine, and long videos in chunks."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from engines import AloneOnTheCard
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, facts_of, finish_builds, rewrite
from small_models import noise
from torch.multiprocessing.reductions import StorageWeakRef
from workflow import IS_TODAYS, loader, report
from zoo import ZOO

from trt_builder.backends import registry
from trt_builder.backends.attention import lossy
from trt_builder.backends.attention.lossy import HOSTS, TACTICS
from trt_builder.bench.fixtures import comfyui_sampling
from trt_builder.compiler.context import BuildContext
from trt_builder.compiler.plans import Plans
from trt_builder.compiler.process.workers import Workers
from trt_builder.compiler.tune import tuner
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.adapters.model import with_engines
from trt_builder.hosts.comfyui.panel.benchmark import streams_of
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.block import chunks
from trt_builder.runtime.block.asked import AskedAttention
from trt_builder.runtime.block.check import BlockCheck
from trt_builder.runtime.engine import Engine
from trt_builder.runtime.selection import Preferences
from trt_builder.service.jobs import JOBS
from trt_builder.store import Store

pytestmark = pytest.mark.each_comfyui
todays = pytest.mark.skipif(not IS_TODAYS, reason="THIS COMFYUI HAS NO SPARSE ATTENTION, so that was not tested.")
H3 = ZOO["MiniMax H3"]
H3 = replace(H3, config=H3.config | {"attention_head_dim": 128, "rope_inv_freq_len": 16, "ffn_hidden_size": 512})
SIZE = {"width": 1024, "height": 768} if ON_GPU else {"width": 512, "height": 384}
LOSSY = [tactic.name for tactic in TACTICS]


@pytest.fixture(scope="module")
def model(pack):
    with torch.inference_mode():
        model = H3.load(torch.bfloat16 if ON_GPU else torch.float32)
        H3.sample(with_engines(model, Preferences()), **SIZE)
        finish_builds()
    return model


def ranked(*fastest):
    """Give the engine's attentions timings, in this order. Without any, the engine is as it is before tuning."""
    store = Store.default()
    for engine in (each for each in store.engines() if "minimax" in each.name):
        engine = store.open(engine.name)
        timed = {"timings": {name: 1.0 + at for at, name in enumerate(fastest)}, "tactic": "pytorch"}
        rewrite(store, engine, choices=tuple(replace(x, **timed) if x.heads else x for x in engine.choices))


def on_the_engine(model):
    """The image, which is the same with the first call's checks and without, and its report."""
    fast = loader(model)
    first, second = H3.sample(fast, **SIZE), H3.sample(fast, **SIZE)
    assert_ran_on_plans(report(fast))
    assert torch.equal(first, second) and not report(fast).left_out
    return second, report(fast)


def lossy_in(report):
    return report.ms.keys() & LOSSY


@pytest.fixture
def int8_node(monkeypatch):
    """Adds ComfyUI's node. Without a card, its kernel is the exact attention with an error of some size."""
    import comfy_kitchen
    from comfy.ldm.modules import attention

    def add(model, error=0.02):
        def attend(q, k, v, scale=None, attn_mask=None):
            exact = F.scaled_dot_product_attention(q, k, v)
            return exact * (1 + error * noise(exact.shape[-1]).sign())

        if not ON_GPU:
            monkeypatch.setattr(comfy_kitchen, "int8_attention", attend)
            monkeypatch.setattr(attention.attention_comfy_kitchen_int8, "container_function", None, raising=False)
            monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))
        clone = model.clone()
        clone.set_model_optimized_attention(attention.attention_comfy_kitchen_int8)
        return clone

    return add


@pytest.fixture
def sparse_node(monkeypatch):
    """Adds ComfyUI's node. Without a card, that takes comfy-kitchen's reference for its kernel."""
    from comfy_extras import nodes_sparse_attention as nodes

    if not ON_GPU:
        monkeypatch.setattr(nodes, "_ineligible", lambda *given: None)

    def add(model, start=0.0, selection=None, **inputs):
        selection = selection or {"selection": "sol-attn", "tau": 1.3}
        return nodes.BlockSparseAttention.execute(model, selection, start, 1.0, **{"min_tokens": 0} | inputs)[0]

    return add


@pytest.mark.skipif(ON_GPU, reason="It traces in this process, where the host is then set up for the card.")
@pytest.mark.thorough
def test_the_tuner_times_the_lossy_tactics_and_chooses_an_exact_one(model, own_store, monkeypatch):
    ours = {"triton_int8_attention", "triton_sol_attn"}
    monkeypatch.setattr(lossy, "_LEAST_TOKENS", dict.fromkeys(HOSTS, 100))
    for name in ours:
        long = lambda spec, part, choice, device: part is None and choice.usual[0][1] > 100  # noqa: E731
        monkeypatch.setitem(registry.TACTICS, name, replace(registry.TACTICS[name], suits=long))
    H3.sample(with_engines(model, Preferences()), **SIZE)
    finish_builds()
    request = replace(JOBS.of(own_store)[0].request, examples=sum((x.request.examples for x in JOBS.of(own_store)), ()))
    with own_store.staging() as staging, torch.inference_mode(False), torch.no_grad():
        context, here = BuildContext(request, own_store, staging), Workers(request, 0, on_device=True)
        context.analysis.trace(request, own_store, None, lambda: None)
        (choice,) = (x for x in context.analysis.choices(request.spec) if x.heads and x.usual[0][1] > 100)
        tactics = context.tactics_for(choice)
        assert Plans(context, here, here).make([(choice, x) for x in tactics], id) == [None] * len(tactics)
        tuning = tuner._Tuner(context, AloneOnTheCard())
        tuning.settle(tuner._Candidates(choice, dict.fromkeys(x.name for x in tactics)))
    (tuned,) = tuning.choices
    assert ours - tuned.timings.keys() == set(), tuned.rejected
    assert tuned.tactic not in LOSSY


def test_nothing_lossy_runs_unasked(model):
    ranked(*LOSSY, "pytorch")
    actual, said = on_the_engine(model)
    assert not lossy_in(said) and relative_error(actual, H3.sample(model, **SIZE)) < LATENT_TOLERANCE


@pytest.mark.parametrize("tactic", ["triton_int8_attention", "int8_attention", *["prequantised_attention"] * ON_GPU])
def test_the_int8_node_gets_the_fastest_8_bit_tactic(model, int8_node, tactic):
    ranked(*dict.fromkeys([tactic, HOSTS["int8"], "pytorch"]))
    (actual, said), exact = on_the_engine(asked := int8_node(model)), H3.sample(model, **SIZE)
    assert lossy_in(said) == {tactic} and not said.remarks
    assert 0 < relative_error(actual, exact) < 1.25 * relative_error(H3.sample(asked, **SIZE), exact) + 0.01 * ON_GPU


def test_an_exact_attention_that_is_faster_runs_in_place_of_the_8_bit_one(model, int8_node):
    ranked("pytorch", *LOSSY)
    actual, said = on_the_engine(int8_node(model, error=0.5))
    assert not lossy_in(said) and relative_error(actual, H3.sample(model, **SIZE)) < LATENT_TOLERANCE


@pytest.mark.skipif(ON_GPU, reason="It needs a kernel of the host's that is better than ours.")
def test_our_kernel_gives_way_where_the_hosts_is_more_accurate(int8_node):
    ranked("triton_int8_attention", HOSTS["int8"], "pytorch")
    actual, said = on_the_engine(asked := int8_node(H3.load(), error=0.001))
    assert lossy_in(said) == {HOSTS["int8"]} and "triton_int8_attention" in facts_of(said, Code.ATTENTION_GAVE_WAY)
    assert relative_error(actual, H3.sample(asked, **SIZE)) < LATENT_TOLERANCE


@todays
@pytest.mark.parametrize("fastest", [[], [HOSTS["sparse"]], ["triton_sol_attn", HOSTS["sparse"]]], ids=len)
def test_the_sparse_node_leaves_the_whole_block_on_the_engine(model, sparse_node, fastest):
    ranked("pytorch", *fastest)
    actual, said = on_the_engine(asked := sparse_node(model))
    expected, exact = H3.sample(asked, **SIZE), H3.sample(model, **SIZE)
    assert lossy_in(said) == set(fastest[:1]) and not said.eager_work and not said.remarks
    assert relative_error(actual, expected) < 0.3 * relative_error(exact, expected) + 0.01 * ON_GPU


@todays
@pytest.mark.parametrize(
    ("inputs", "sparse"), [({}, 4), ({"start": 0.3}, 2), ({"dense_blocks": "0"}, 2), ({"min_tokens": 1 << 20}, 0)]
)
def test_the_sparse_nodes_dense_steps_and_blocks_stay_dense(model, sparse_node, int8_node, inputs, sparse):
    ranked(HOSTS["int8"], HOSTS["sparse"], "pytorch")
    _, said = on_the_engine(sparse_node(int8_node(model), **inputs))
    assert said.ms.get(HOSTS["sparse"], 0) == 2.0 * sparse and (HOSTS["int8"] in said.ms or sparse == 4)


@todays
def test_only_the_calls_that_the_sparse_node_leaves_dense_are_replayed(model, sparse_node, monkeypatch):
    ranked("pytorch", HOSTS["sparse"])
    monkeypatch.setattr(Engine, "launch_ms", lambda engine, graph: 1e9)
    actual, said = on_the_engine(asked := sparse_node(model, start=0.3))
    assert said.block_replays == 2 and relative_error(actual, H3.sample(asked, **SIZE)) < LATENT_TOLERANCE


def test_the_16_bit_inputs_are_freed_before_our_8_bit_kernel_runs(model, int8_node, monkeypatch):
    ranked("triton_int8_attention", HOSTS["int8"], "pytorch")
    H3.sample(fast := loader(int8_node(model)), **SIZE)
    tactic, storages, left = registry.TACTICS["triton_int8_attention"], [], []

    def prepare(given):
        storages.append(StorageWeakRef(given.v.untyped_storage()))
        return tactic.prepare(given)

    def approximate(*given):
        if not ON_GPU:
            gc.collect()  # Triton's interpreter leaves its arguments in reference cycles.
        left.append(not storages[-1].expired())
        return tactic.approximate(*given)

    monkeypatch.setitem(registry.TACTICS, tactic.name, replace(tactic, prepare=prepare, approximate=approximate))
    monkeypatch.setattr(AskedAttention, "allows_a_graph", lambda *given, **more: False)
    H3.sample(fast, **SIZE)
    assert left == [False] * 4


@todays
def test_a_sparse_mode_that_our_kernel_lacks_runs_on_the_hosts(model, sparse_node):
    ranked("triton_sol_attn", HOSTS["sparse"], "pytorch")
    actual, said = on_the_engine(asked := sparse_node(model, selection={"selection": "sla", "keep_percent": 30.0}))
    assert lossy_in(said) == {HOSTS["sparse"]}
    assert relative_error(actual, H3.sample(asked, **SIZE)) < LATENT_TOLERANCE


@todays
def test_the_function_that_the_sparse_node_hands_to_h3s_blocks_is_not_called(model, sparse_node, monkeypatch):
    from comfy_extras import nodes_sparse_attention as nodes

    ranked(HOSTS["sparse"], "pytorch")
    expected, _ = on_the_engine(sparse_node(model))
    monkeypatch.setattr(nodes, "h3_eligible", lambda *given: True)
    monkeypatch.setattr(nodes, "h3_sparse_attention", None)
    assert torch.equal(on_the_engine(sparse_node(model))[0], expected)


@todays
def test_a_sparse_node_with_a_setting_that_we_do_not_know_runs_as_it_is(model, sparse_node, monkeypatch):
    from comfy_extras import nodes_sparse_attention as nodes

    ranked("triton_sol_attn", HOSTS["sparse"], "pytorch")
    monkeypatch.setattr(nodes, "h3_eligible", lambda *given: False)
    asked = sparse_node(model)
    override = asked.model_options["transformer_options"]["optimized_attention_override"]
    next(x.cell_contents for x in override.__closure__ if hasattr(x.cell_contents, "tau")).key_order = True
    fast = loader(asked)
    assert relative_error(H3.sample(fast, **SIZE), H3.sample(asked, **SIZE)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert not lossy_in(report(fast)) and [*report(fast).within_blocks.values()] == [["attention"]]


def test_a_long_video_runs_in_chunks_and_the_host_is_asked_for_a_short_one_only(model, monkeypatch):
    ranked()
    whole, before = on_the_engine(model)
    checked, builds, check = [], JOBS.all(), BlockCheck.__init__
    monkeypatch.setattr(chunks, "MAX_BYTES", 1_000_000 if ON_GPU else 600_000)
    monkeypatch.setattr(
        BlockCheck, "__init__", lambda *given, **named: checked.append(max(given[2].sizes)) or check(*given, **named)
    )
    ranked()
    actual, said = on_the_engine(model)
    assert said.plan_runs > before.plan_runs and relative_error(actual, whole) < LATENT_TOLERANCE
    assert 0 < max(checked) < SIZE["width"] * SIZE["height"] // 1024 and JOBS.all() == builds


@pytest.mark.thorough
def test_ltx_2_from_an_image_runs_in_chunks_of_frames(own_store, monkeypatch):
    def sample(model):
        latent = comfyui_sampling.empty_latent(shapes := [(1, 128, 9, 4, 4), ltx.audio])
        prompt, mask = [[noise(1, 12, ltx.prompt_width), {}]], comfyui_sampling.mask_of_later_frames(shapes)
        return streams_of(comfyui_sampling.sample(model, prompt, prompt, latent, 2, 1.0, None, mask))

    ltx, taken, run = ZOO["LTX-2"], [], chunks.Chunks.run
    sample(fast := with_engines(model := ltx.load(), Preferences()))
    finish_builds()
    monkeypatch.setattr(chunks, "MAX_BYTES", 30_000)
    monkeypatch.setattr(chunks.Chunks, "run", lambda own, *given: taken.append(own.count) or run(own, *given))
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert 9 in taken and not report(fast).left_out
