"""Engines that are damaged or from elsewhere: refused before loading, found by `verify`, rebuilt in one step."""

import json
import os
from dataclasses import replace

import pytest
from engines import contents_of, manifest_path, probe, run_probe
from machine import BACKEND, assert_ran_on_plans, facts_of, finish_builds

from trt_builder import Profile
from trt_builder.cli import main
from trt_builder.core.errors import NewerFormat
from trt_builder.core.reasons import Code
from trt_builder.store import catalog
from trt_builder.store.index import INDEX


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def republish(store, engine, staging, **changes):
    changed = replace(engine, **changes)
    store.publish(changed, staging)
    if changed.name != engine.name:
        store.remove(engine.name)
    return changed


def a_plan(change):
    return lambda store, engine: change(store.home / "plans" / engine.plans[0].plan.name)


def its_manifest(change):
    return lambda store, engine: edit(manifest_path(store, engine), change)


def from_elsewhere(**changes):
    def move(store, engine):
        with store.staging() as staging:
            spec = replace(engine.spec, environment=replace(engine.spec.environment, **changes))
            return republish(store, engine, staging, spec=spec).name

    return move


def its_cache(store, engine):
    with store.staging() as staging:
        cache, first = staging.add(b"compiled kernels", ".cache"), engine.choices[0]
        choices = replace(first, plan=replace(first.plan, cache=cache)), *engine.choices[1:]
        republish(store, engine, staging, choices=choices)
    edit(store.home / "plans" / cache.name, flip)


DAMAGE = {
    "a truncated plan": (a_plan(lambda path: edit(path, lambda data: data[:-9])), "is damaged: it has"),
    "one byte of a plan": (a_plan(lambda path: edit(path, flip)), "checksum has changed"),
    "a missing plan": (a_plan(os.unlink), "cannot be read"),
    "a damaged cache": (its_cache, ".cache is damaged"),
    "a truncated manifest": (its_manifest(lambda data: data[:200]), "manifest is damaged"),
    "one digit of a manifest": (its_manifest(lambda data: data.replace(b'"count": 1', b'"count": 2')), "checksum"),
    "a newer format": (its_manifest(lambda data: data.replace(b'"format": 1', b'"format": 2')), "Update TRT Builder"),
    "another card": (from_elsewhere(device="Voodoo 2"), "Voodoo 2"),
    "another TensorRT": (from_elsewhere(library="tensorrt_rtx 0.9"), "tensorrt_rtx 0.9"),
    "another CUDA": (from_elsewhere(cuda="9"), "for CUDA 9"),
}


def verified(capsys):
    capsys.readouterr()
    code = main(["verify", "--json"])
    return code, {row["name"]: " ".join(row["problems"]) for row in json.loads(capsys.readouterr().out)["engines"]}


@pytest.mark.parametrize("kind", DAMAGE)
def test_it_is_refused_before_loading_and_verify_finds_it(store, capsys, monkeypatch, kind):
    (harm, said), (engine, other) = DAMAGE[kind], store.engines()
    assert verified(capsys) == (0, {engine.name: "", other.name: ""})
    name = harm(store, engine) or engine.name
    with monkeypatch.context() as patch:
        patch.setattr(f"trt_builder.backends.{BACKEND}.LoadedPlan.__init__", lambda *_: pytest.fail("Deserialised."))
        report = run_probe(store)
    assert said in " ".join(facts_of(report, Code.ENGINE_UNUSABLE)) and not report.engines
    assert_ran_on_plans(run_probe(store, 48))
    code, problems = verified(capsys)
    assert code == 1 and said in problems[name] and not problems[other.name]
    assert main(["list"]) == 0 and other.name in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["one byte of a plan", "a newer format", "another card"])
def test_one_command_rebuilds_it(store, kind):
    engine = store.engines()[0]
    assert main(["rebuild", DAMAGE[kind][0](store, engine) or engine.name]) == 0
    assert store.find_intact(engine.name).written > engine.written
    assert_ran_on_plans(run_probe(store))


def test_a_loader_rebuilds_by_itself_and_exports_a_damaged_graph_again(store, capsys):
    engine, other = store.engines()
    edit(store.graph(other.graphs[0]), flip)
    assert ".onnx, which later builds reuse, is damaged" in verified(capsys)[1][other.name]
    DAMAGE["a truncated manifest"][0](store, engine)
    assert Code.BEING_BUILT in run_probe(store, when_no_engine_fits="build in background").codes
    finish_builds()
    assert_ran_on_plans(run_probe(store))
    assert verified(capsys)[0] == 0


def test_what_a_newer_release_stored_is_left_alone(store):
    engine, other = store.engines()
    DAMAGE["a newer format"][0](store, engine)
    store.remove(other.name)
    before = contents_of(store)
    assert all((store.home / "plans" / file.name).exists() for file in engine.files)
    assert Code.CANNOT_BUILD in run_probe(store, when_no_engine_fits="build in background").codes
    with pytest.raises(NewerFormat):
        probe(store).build(Profile.of(32, 32))
    assert contents_of(store) == before


@pytest.mark.parametrize("change", [flip, lambda data: b"", lambda data: data[:99]])
def test_a_damaged_index_costs_nothing(store, change):
    before = store.summaries()
    edit(store.home / INDEX, change)
    catalog.forget()
    assert type(store)(store.home).summaries() == before


def test_a_manifest_that_rots_behind_the_indexs_back_is_refused(store):
    path = manifest_path(store, store.summaries()[0][0])
    status = path.stat()
    edit(path, flip)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    catalog.forget()
    assert Code.ENGINE_UNUSABLE in run_probe(type(store)(store.home)).codes
