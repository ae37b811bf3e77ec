"""A trace's guards are what it has read. Other packs' code becomes the smallest call-out that holds it."""

import time
from dataclasses import replace
from types import MethodType

import blocks
import pytest
import torch
import torch.nn.functional as F
from blocks import CPU, HOST, WIDTH, Block, noise, run, traced
from torch import nn
from torch.testing import assert_close

from trt_builder import Profile
from trt_builder.compiler.process.request import Request
from trt_builder.compiler.traces import BlockTraces
from trt_builder.core.host import Architecture
from trt_builder.core.reasons import Code
from trt_builder.graph.options import entries_read
from trt_builder.models.transformers import UNKNOWN
from trt_builder.runtime.block.binding import TracedBinding
from trt_builder.runtime.block.patches import find_call_outs
from trt_builder.runtime.guards.code import CodeGuard
from trt_builder.store import Manifest, Spec, Store
from trt_builder.store import traces as bounds
from trt_builder.store.manifest import Environment
from trt_builder.weights.resident import ResidentWeights

X, PROFILE = noise(2, 6, WIDTH), Profile.of(64, 64)
SPEC = Spec(
    Architecture("", "unknown", "", "float32", {}),
    PROFILE,
    PROFILE.usual_call,
    Environment("torch", "", "", ""),
    traced=True,
)
exec("def of_a_pack(*args): return -args[-1]", pack := {"__name__": "a_pack"})


def scaled(block, x, transformer_options):
    return block.a(x) * block.scale * getattr(block, "_extra", 1) * transformer_options.get("gain", 1.0)


@pytest.fixture
def build(tmp_path):
    """From a block, its calls' options and an engine's traces, to the analysis after a build."""

    def run_build(block, *calls, stored=()):
        analysis = BlockTraces(nn.ModuleList([blocks.replica(block) for _ in range(2)]), UNKNOWN, HOST, None)
        examples = (blocks.example_of(block, X, transformer_options=options) for options in calls)
        examples = tuple(replace(each, kind=UNKNOWN.kind(blocks.replica(block))) for each in examples)
        engine = Manifest(SPEC, (), (), 0.0, 0.0, traces=tuple(stored))
        analysis.trace(Request(SPEC, "", "cpu", {}, examples=examples), run_build.store, engine, lambda: None)
        return analysis

    run_build.store = Store(tmp_path)
    (tmp_path / "engines" / SPEC.name).mkdir(parents=True)
    return run_build


def test_a_trace_notes_the_settings_and_options_that_it_read_also_if_absent(build):
    (trace,) = build(Block(scaled, scale=2.0, step=7), {"gain": 0.5, "step": 0.1}).traces
    assert trace.example.options == ("gain",)
    assert {key: value for key, value in trace.example.settings if "." not in key and key != "body"} == {
        "_extra": "",
        "scale": "2.0",
    }


def test_a_kind_of_block_that_this_host_lacks_is_refused_for_its_own_code_alone(tmp_path):
    block = Block(scaled, scale=2.0)
    example = replace(blocks.example_of(block, X, transformer_options={}), kind="of another release")
    analysis = BlockTraces(nn.ModuleList([blocks.replica(block) for _ in range(2)]), UNKNOWN, HOST, None)
    analysis.trace(Request(SPEC, "", "cpu", {}, examples=(example,)), Store(tmp_path), None, lambda: None)
    (trace,) = analysis.traces
    assert trace.reason == Code.OTHER_SETTINGS().stored and Block.__module__ in trace.source


def test_only_an_option_that_is_read_makes_another_trace(build):
    block = Block(scaled, scale=2.0)
    assert len(build(block, *({"gain": 0.5, "step": step / 10} for step in range(5))).traces) == 1
    assert len(build(block, {"gain": 0.5}, {"gain": 0.7}, {}).traces) == 3


def test_code_that_goes_through_all_options_has_read_all_but_the_idle_ones(build):
    block = Block(lambda block, x, transformer_options: block.a(x) * len({**transformer_options}))
    (trace,) = build(block, {"step": 0.1}).traces
    assert entries_read({"step": 0.2, "new": 1, "wrappers": {}}, trace.example.options) == {"new": 1, "step": 0.2}


@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        (lambda block: setattr(block, "step", 8), False),
        (lambda block: setattr(block, "_note", object()), False),
        (lambda block: setattr(block, "scale", 3.0), True),
        (lambda block: setattr(block, "_extra", 3.0), True),
        (lambda block: setattr(block.norm, "eps", 0.1), True),
        (lambda block: setattr(block, "a", nn.Linear(WIDTH, WIDTH)), True),
        (lambda block: block.norm.register_forward_hook(print), True),
        (lambda block: (delattr(block, "step"), setattr(block, "_extra", 3.0)), True),
    ],
)
def test_a_binding_holds_until_something_changes_that_a_trace_has_read(change, is_stale):
    block, facts = (
        Block(scaled, scale=2.0, step=7),
        (UNKNOWN, HOST, ResidentWeights(HOST, CPU), "float32", "default", 1, {}),
    )
    binding = TracedBinding(block, *facts, frozenset(("scale", "_extra")))
    assert not binding.obstacle and not binding.is_stale(True)
    change(block)
    assert binding.is_stale(True) == is_stale


def test_a_function_that_ran_is_guarded_and_one_that_did_not_is_not(monkeypatch):
    block, guard = Block(lambda block, x: F.silu(block.a(x))), CodeGuard(HOST)
    guard.record(lambda: block(X), block)
    monkeypatch.setattr(F, "gelu", pack["of_a_pack"])
    assert guard.holds()
    monkeypatch.setattr(F, "silu", pack["of_a_pack"])
    assert not guard.holds()


class WithAMethod(Block):
    def mix(self, x):
        return x.sin()


def hook_after(block):
    block.a.register_forward_hook(pack["of_a_pack"])


def hook_before(block):
    block.a.register_forward_pre_hook(lambda layer, given: (2 * given[0],))


def replace_forward(block):
    block.norm.forward = pack["of_a_pack"]


def replace_method(block):
    block.mix = MethodType(pack["of_a_pack"], block)


@pytest.mark.parametrize(
    ("patch", "target", "code", "products"),
    [
        (hook_after, "wrapper a", Code.HOOK, 2),
        (hook_before, "layer a", Code.HOOK, 1),
        (replace_forward, "layer norm", Code.METHOD_REPLACED, 2),
        (replace_method, "method mix", Code.METHOD_REPLACED, 2),
    ],
)
def test_a_patch_costs_only_what_it_touches(patch, target, code, products):
    block = WithAMethod(lambda block, x: block.b(block.mix(block.a(block.norm(x)))))
    without = block(X)
    patch(block)
    assert {each: reason.code for each, reason in find_call_outs(block, HOST, {}).items()} == {target: code}
    graph = traced(block, X)
    assert graph.targets == [target]
    assert sum(node[0] == "linear" for part in graph.subgraphs.values() for node in part.nodes) == products
    assert_close(actual := run(graph, block, X), block(X))
    assert not torch.allclose(actual, without)


def test_a_wrapper_is_handed_the_product_and_does_not_compute_it_again(monkeypatch):
    hook_after(block := Block(lambda block, x: block.a(x)))
    graph, calls, linear = traced(block, X), [], F.linear
    monkeypatch.setattr(F, "linear", lambda *args: calls.append(1) or linear(*args))
    run(graph, block, X)
    assert calls == [1]


def test_a_method_that_is_put_back_leaves_no_mark():
    block = WithAMethod(scaled)
    replace_method(block)
    block.mix, block.norm.forward = MethodType(WithAMethod.mix, block), block.norm.forward
    assert not find_call_outs(block, HOST, {})


def of_another_host(trace, **changes):
    return replace(trace, source=trace.source | {"blocks": "another release"}, **changes)


def test_another_hosts_traces_and_their_choices_stay_beside_ours(build):
    block = Block(scaled, scale=2.0)
    first = build(block, {"gain": 0.5})
    theirs, choices = (
        of_another_host(*first.traces, kind="theirs"),
        [replace(x, kind="theirs") for x in first.choices(SPEC)],
    )
    both = build(block, {"gain": 0.5}, stored=[theirs])
    assert both.traces[0] == theirs and len(both.traces) == 2 and both.own == both.traces[1:]
    assert (
        both.choices_of_other_hosts([*choices, replace(choices[0], part="gone")], both.choices(SPEC)) == choices != []
    )


def test_the_least_used_traces_make_room(build):
    block = Block(scaled, scale=2.0)
    (trace,) = build(block, {"gain": 0.5}).traces
    dead = [replace(trace, source=trace.source | {"blocks": str(at)}, made=float(at)) for at in range(bounds.MAX_ALIKE)]
    bounds.note_use(build.store, SPEC.name, dead[0])
    after = build(block, {"gain": 0.5}, stored=dead)
    assert len(after.own) == 1 and after.traces == [dead[0], *dead[2:], *after.own]


def test_one_build_adds_a_bounded_number_of_alike_traces_and_other_calls_still_get_theirs(build, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_ALIKE", 3)
    started, calls = time.time(), [{"gain": step / 10} for step in range(1, 9)]
    *alike, plain = traces = build(Block(scaled, scale=2.0), *calls, {}).traces
    assert len(alike) == 3 and "gain" not in plain.example.arguments
    assert bounds.is_full(alike, traces, started) and not bounds.is_full([plain], traces, started)
    assert not bounds.is_full(alike, traces, time.time()), "a host that starts later may push them out"
