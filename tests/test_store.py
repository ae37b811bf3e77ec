import json

import pytest
from machine import files_in

from trt_builder import Profile
from trt_builder.cli import main
from trt_builder.errors import EngineError
from trt_builder.host import Architecture
from trt_builder.store import Manifest, Spec, Store
from trt_builder.store.manifest import Choice, Environment, PlanRecord


def add_engine(store, side, *contents):
    profile, shapes = Profile.of(side, side), ((2, 8, 8, 320),)
    architecture = Architecture("comfyui", "ldm-unet", "SD 1", "float16", {"model_channels": 320})
    spec = Spec(architecture, profile, profile.usual_call, Environment("tensorrt", "tensorrt_rtx 1", "card", "linux"))
    with store.workshop() as workshop:
        plans = [PlanRecord(content.decode(), workshop.add(content, ".plan")) for content in contents]
        choices = [Choice("kind", "block", "residual", shapes, shapes, shapes, 1, "tensorrt", plan) for plan in plans]
        engine = Manifest(spec, tuple(choices), (), 0.001, 1.0)
        store.publish(engine, workshop)
    return engine


def manifest_path(store, engine):
    return store.home / "engines" / engine.name / "manifest.json"


def test_an_engine_reads_back_as_it_was_written(own_store):
    engine = add_engine(own_store, 512, b"one")
    assert Store(own_store.home).engines() == [engine]
    assert json.loads(manifest_path(own_store, engine).read_text())["format"] == 1


def test_removing_an_engine_keeps_what_another_needs(own_store):
    first, second = add_engine(own_store, 512, b"shared", b"own"), add_engine(own_store, 768, b"shared")
    (own_store.home / "plans" / "another pack.plan").touch()
    assert main(["remove", first.name]) == 0
    assert own_store.find_intact(second.name) == second
    assert main(["remove", second.name]) == 0
    assert files_in(own_store) == ["another pack.plan"]


def test_a_changed_plan_is_not_handed_out(own_store):
    engine = add_engine(own_store, 512, b"plan")
    (file,) = engine.files
    (own_store.home / "plans" / file.name).write_bytes(b"plaN")
    assert own_store.find_intact(engine.name) is None
    with pytest.raises(EngineError, match="damaged"):
        own_store.read(file)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "Update TRT Builder"),
        (lambda text: text.replace('".plan"', '"/../../x.plan"'), "damaged"),
        (lambda text: text.replace('"count": 1', '"count": "one"'), "damaged"),
    ],
)
def test_a_bad_manifest_is_named_and_the_others_still_list(own_store, capsys, edit, problem):
    bad, good = add_engine(own_store, 512, b"bad"), add_engine(own_store, 768, b"good")
    path = manifest_path(own_store, bad)
    path.write_text(edit(path.read_text()))
    assert main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in listed["engines"]] == [good.name]
    assert problem in listed["unreadable"][bad.name]


def test_an_abandoned_workshop_is_swept_and_a_live_one_is_not(own_store):
    (own_store.home / "work" / "abandoned").mkdir(parents=True)
    (own_store.home / "work" / "abandoned" / "half.plan").touch()
    with own_store.workshop() as live:
        file = live.add(b"kept", ".plan")
        with own_store.workshop():
            assert files_in(own_store) == [file.name]
    assert list((own_store.home / "work").iterdir()) == []
