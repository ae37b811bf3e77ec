import json
import re

import pytest
from engines import add_engine, manifest_path
from machine import files_in

from trt_builder.cli import main
from trt_builder.core.errors import EngineError
from trt_builder.store import Store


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
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "Update TRT Builder"),
        (lambda text: text.replace('".plan"', '"/../../x.plan"'), "damaged"),
        (lambda text: text.replace('"count": 1', '"count": "one"'), "damaged"),
    ],
)
def test_a_bad_manifest_is_named_and_the_others_still_list(own_store, capsys, edit, problem):
    bad, good = add_engine(own_store, 512, b"bad"), add_engine(own_store, 768, b"good")
    path = manifest_path(own_store, bad)
    path.write_text(edit(re.sub(r'"checksum": "\w+",', "", path.read_text())))
    assert main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in listed["engines"]] == [good.name]
    assert problem in listed["unreadable"][bad.name]


def test_an_abandoned_workshop_is_swept_and_a_live_one_is_not(own_store):
    (abandoned := own_store.home / "work" / ("a" * 32)).mkdir(parents=True)
    (abandoned / "half.plan").touch()
    with own_store.staging() as live:
        file = live.add(b"kept", ".plan")
        with own_store.staging():
            assert files_in(own_store) == [file.name]
    assert list((own_store.home / "work").iterdir()) == []
