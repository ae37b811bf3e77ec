"""A manifest is data. One that names anything else, or whose program cannot run, is damaged, and nothing is called."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from trt_builder.cli import main
from trt_builder.core.errors import DamagedManifest, NotCovered, UnsupportedModel
from trt_builder.core.records import digest
from trt_builder.graph.signature import join
from trt_builder.hosts.config import network_class
from trt_builder.service.verify import verify

FIXTURE = Path(__file__).parents[1] / "formats" / "1-traced-qwen-image"


def in_the_program(change):
    def forge(manifest):
        change(program := json.loads(manifest["traces"][0]["program"]))
        manifest["traces"][0]["program"] = json.dumps(program)

    return forge


def call_of(program):
    return next(step["call"] for step in program["steps"] if step["call"])


def calling(target):
    return in_the_program(lambda program: call_of(program).update(target=target))


def with_operator(name):
    def forge(manifest):
        choice = next(each for each in manifest["choices"] if "addmm" in each["part"] or "mul.Tensor" in each["part"])
        choice["part"] = choice["part"].replace("mul.Tensor", name)

    return forge


FORGERIES = {
    "a function of the system's": calling("function posix:mknod"),
    "a function that the host imports": calling("function comfy.utils:os.system"),
    "another function of the host's": calling("function comfy.utils:save_torch_file"),
    "a way out of the block": calling("layer attn.__class__"),
    "an operator of another library": calling("operator torch.ops:aten.from_file"),
    "a function as a named tuple": in_the_program(
        lambda program: program["result"].append(["named tuple", "builtins:open", ["str", "made"], ["str", "w"]])
    ),
    "a class among the example's arguments": lambda manifest: manifest["traces"][0]["example"].update(
        arguments='["object", "subprocess:Popen", []]'
    ),
    "a closure of the system's": in_the_program(
        lambda program: call_of(program)["arguments"].append(["closure", "os:f.<locals>.g", ["tuple"]])
    ),
    "an operator that writes files": with_operator("from_file.default"),
    "a target in the configuration": lambda manifest: manifest["spec"]["architecture"]["config"]["arguments"].update(
        target="os.system"
    ),
    "no JSON": lambda manifest: manifest["traces"][0].update(program="{"),
    "no steps": in_the_program(lambda program: program.pop("steps")),
    "a lost step": in_the_program(lambda program: program["steps"].pop(0)),
    "a lost result": in_the_program(lambda program: program.update(results=[999] * len(program["results"]))),
    "an unknown size": in_the_program(lambda program: program["guards"].append(["Exec", "s0"])),
}


@pytest.mark.parametrize("with_checksum", [True, False])
@pytest.mark.parametrize("forgery", FORGERIES)
def test_it_is_refused_as_damaged(own_store, forgery, with_checksum, capsys):
    shutil.copytree(FIXTURE, own_store.home)
    (path,) = own_store.home.glob("engines/*/manifest.json")
    del (manifest := json.loads(path.read_bytes()))["checksum"]
    FORGERIES[forgery](manifest)
    path.write_text(json.dumps(manifest | ({"checksum": digest(manifest)} if with_checksum else {})))
    with pytest.raises(DamagedManifest):
        own_store.open(path.parent.name)
    assert not own_store.summaries()[0] and not verify(own_store, torch.device("cpu"))["ok"]
    assert main(["verify"]) == 1 and "damaged" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["json:dumps", "json:codecs.StreamWriter", "subprocess:Popen"])
def test_only_a_class_of_plain_data_is_made_by_its_own_name(name):
    with pytest.raises(NotCovered):
        join(("object", name, ()), [], [], print)


def test_only_a_network_is_made_from_a_configuration():
    assert network_class(torch.nn.Linear, "Linear") is torch.nn.Linear
    with pytest.raises(UnsupportedModel):
        network_class(torch.save, "save")
