"""Cards and installs that users have, and that the tests' machines lack."""

import sys
import types
from dataclasses import replace

import onnx
import pytest
import torch
from engines import AloneOnTheCard, probe, run_probe
from machine import ON_GPU, rewrite
from test_doctor import CARD, pretend

from trt_builder import Profile, backends
from trt_builder.backends import conditions, onnx_graph, onnxruntime, tensorrt, tensorrt_library
from trt_builder.backends.registry import TACTICS
from trt_builder.backends.tactic import InputRanges
from trt_builder.compiler.process import child
from trt_builder.compiler.process.request import BUILD, TUNE
from trt_builder.compiler.tune import tuner
from trt_builder.compiler.tune.part_tester import PartTester
from trt_builder.core.errors import BackendUnavailable, BuildFailed, NotOnThisCard
from trt_builder.runtime.engine import needs_tuning
from trt_builder.service import doctor
from trt_builder.service.jobs import JOBS

SMALL = Profile.of(32, 32)
on_the_cpu = pytest.mark.skipif(ON_GPU, reason="It needs a TensorRT that fails, or builds in this process.")


def graph(operator, dtype, shape):
    text = f"g ({dtype}{shape} operand0, {dtype}{shape} operand1) => ({dtype}{shape} y) {{ y = {operator}"
    header = '<ir_version: 9, opset_import: ["": 20]>'
    return onnx.parser.parse_model(f"{header} {text}(operand0, operand1) }}").SerializeToString()


def in_this_process(task, request, store, monkeypatch):
    monkeypatch.setenv("TRT_BUILDER_WORKERS", "1")
    with store.staging() as staging:
        child._work(task, request, staging, AloneOnTheCard())
    return store.open(request.spec.name)


@pytest.mark.parametrize(
    ("operator", "dtype", "shape", "missing"),
    [
        ("MatMul", "float", [8, 8], "products in float32"),
        ("Gemm", "float", [8, 8], "products in float32"),
        ("Conv", "float16", [1] * 5, "3D convolutions"),
        ("MatMul", "float16", [8, 8], None),
        ("Conv", "float", [1] * 4, None),
    ],
)
def test_what_turing_cannot_run_is_not_built(operator, dtype, shape, missing, monkeypatch, tmp_path):
    assert onnx_graph.missing_on_turing(graph(operator, dtype, shape)) == missing
    if missing and tensorrt_library.installed() == tensorrt_library.RTX:
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (7, 5))
        with pytest.raises(NotOnThisCard, match=missing):
            tensorrt.build(graph(operator, dtype, shape), InputRanges((), (), ()), CARD, tmp_path)


@on_the_cpu
def test_a_part_that_the_card_lacks_takes_another_way(own_store, monkeypatch):
    def build(graph, *arguments):
        if b"conv" in graph.lower() and b"Sigmoid" not in graph:
            raise NotOnThisCard("It has no such thing.")
        return onnxruntime.build(graph, *arguments)

    monkeypatch.setitem(TACTICS, "onnxruntime", replace(TACTICS["onnxruntime"], build=build))
    engine = in_this_process(BUILD, probe(own_store).request(SMALL), own_store, monkeypatch)
    ways = {(choice.block, choice.tactic, *choice.rejected.values()) for choice in engine.choices}
    assert ways == {("conv_in", "pytorch", "It has no such thing."), ("norm_out", "onnxruntime")}
    assert run_probe(own_store).plan_runs == 1


@on_the_cpu
def test_a_failed_tensorrt_build_falls_back_to_torch_under_auto(own_store, monkeypatch):
    """Without a card, TensorRT loads no plan."""
    target = probe(own_store)
    request = target.request(ranged := Profile.of((32, 32, 48), 32))
    environment = replace(request.spec.environment, backend="tensorrt", library="tensorrt_rtx 1.6")
    request = replace(request, spec=replace(request.spec, environment=environment))
    assert request.may_fall_back and not target.request(ranged, "torch").any_backend
    with pytest.raises(BuildFailed, match="No plan for"):
        JOBS.build(replace(request, any_backend=False), target.host).wait()
    engine = (job := JOBS.build(request, target.host)).wait()
    assert engine.name == request.spec.name and "'torch' backend, because TensorRT failed: No plan for" in str(job)
    monkeypatch.setitem(TACTICS, "inductor", replace(TACTICS["inductor"], suits=lambda *_: False))
    tuned = in_this_process(TUNE, request, own_store, monkeypatch)
    assert tuned.speedup and tuned.fell_back and not any("tensorrt" in each.rejected for each in tuned.choices)


@on_the_cpu
def test_a_tactic_stays_if_the_host_leaves_no_memory_to_time_it(own_store, monkeypatch):
    def no_room(tester, runner):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    request = probe(own_store).request(SMALL, "torch")
    in_this_process(BUILD, request, own_store, monkeypatch)
    monkeypatch.setattr(tuner, "race", lambda timers: ([1.0 + at for at in range(len(timers))], True))
    before = in_this_process(TUNE, request, own_store, monkeypatch)
    monkeypatch.setattr(PartTester, "timer", no_room)
    after = in_this_process(TUNE, replace(request, tune_again=True), own_store, monkeypatch)
    assert after.written > before.written and before.plans
    assert [(x.tactic, x.plan, x.timings) for x in after.choices] == [
        (x.tactic, x.plan, x.timings) for x in before.choices
    ]


@on_the_cpu
def test_the_tuner_times_with_the_hosts_settings_and_again_when_those_change(own_store, monkeypatch):
    matmul, seen, time = torch.backends.cuda.matmul, set(), PartTester.timer
    monkeypatch.setitem(TACTICS, "inductor", replace(TACTICS["inductor"], suits=lambda *_: False))
    monkeypatch.setattr(PartTester, "timer", lambda *given: seen.add(matmul.allow_fp16_accumulation) or time(*given))
    plain = probe(own_store).request(SMALL, "torch")
    with conditions.imposed(["allow_fp16_accumulation"]):
        fast = probe(own_store).request(SMALL, "torch")
    in_this_process(BUILD, fast, own_store, monkeypatch)
    engine = in_this_process(TUNE, fast, own_store, monkeypatch)
    assert seen == {True} and not matmul.allow_fp16_accumulation
    assert not needs_tuning(engine, fast.conditions) and needs_tuning(engine, plain.conditions)

    with_triton = replace(fast, conditions=(*fast.conditions, "triton 3.6"))
    assert needs_tuning(engine, with_triton.conditions)
    with monkeypatch.context() as broken:
        broken.setattr("trt_builder.kernels.pointwise.add_into", lambda *_: 1 / 0)
        rewrite(own_store, engine, speedup=7.0)
        assert in_this_process(TUNE, with_triton, own_store, monkeypatch).speedup == 7.0
    engine = in_this_process(TUNE, with_triton, own_store, monkeypatch)
    assert engine.speedup != 7.0 and not needs_tuning(engine, with_triton.conditions)


@pytest.mark.parametrize(("version", "major", "too_old"), [("10.7", 12, True), ("10.8", 12, False), ("10.4", 8, False)])
def test_a_classic_tensorrt_that_is_older_than_the_card(monkeypatch, version, major, too_old):
    pretend(monkeypatch, capability=(major, 0), wheels={"tensorrt": version})
    module = types.SimpleNamespace(__name__="tensorrt", __version__=version)
    monkeypatch.setattr(tensorrt_library, "library", lambda: module)
    assert backends.environment("auto", CARD, "float16").backend == ("torch" if too_old else "tensorrt")
    assert doctor._tensorrt(CARD).ok != too_old
    if too_old:
        with pytest.raises(BackendUnavailable, match=r"10\.7 is too old for Some Card.*pip install tensorrt-rtx-cu13"):
            backends.environment("tensorrt", CARD, "float16")


def test_a_foreign_module_in_tensorrts_place_counts_as_none(monkeypatch):
    for name in (tensorrt_library.RTX, tensorrt_library.CLASSIC):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert tensorrt_library.installed() is None


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_tensorrt_provider_keeps_the_models_precision(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "provider_for", lambda device: onnxruntime.TENSORRT)
    plan = onnxruntime.build(graph("MatMul", dtype, [8, 8]), InputRanges((), (), ()), CARD, tmp_path)
    assert plan.startswith(b'{"trt_fp16_enable": ' + (b"true" if dtype == "float16" else b"false"))
