"""A manifest is data. One that names anything else, or whose graph cannot run, is damaged, and nothing is called."""

import functools
import json
import shutil
from pathlib import Path

import blocks
import pytest
import torch
from blocks import WIDTH, Block, example_of, noise, traced

from trt_builder.cli import main
from trt_builder.core.errors import DamagedManifest, NotCovered, UnsupportedModel
from trt_builder.core.records import digest, to_json
from trt_builder.core.sources import source_of
from trt_builder.graph.signature import join
from trt_builder.hosts.config import network_class
from trt_builder.service.verify import verify
from trt_builder.store.manifest import Manifest, Trace

EARLIER = Path(__file__).parents[1] / "formats" / "1-traced-qwen-image"


@functools.cache
def todays_trace():
    """Of a block with an attention, which is named as one of ComfyUI's."""
    block, x = (
        Block(lambda block, x: x * blocks.attend(block.a(x), x, block.b(x), 2, transformer_options={})),
        noise(2, 6, WIDTH),
    )
    graph = to_json(traced(block, x)).replace("blocks:attend", "comfy.ldm.flux.math:optimized_attention")
    return to_json(Trace(example_of(block, x), source_of(()), "kind", "blocks.0", graph))


def in_the_graph(change):
    def forge(manifest):
        change(graph := json.loads(manifest["traces"][0]["program"]))
        manifest["traces"][0]["program"] = json.dumps(graph)

    return forge


def call_of(graph):
    return graph["calls"][0] if "calls" in graph else next(step["call"] for step in graph["steps"] if step["call"])


def calling(target):
    return in_the_graph(lambda graph: call_of(graph).update(target=target))


def with_node(*node):
    return in_the_graph(lambda graph: next(iter(graph["subgraphs"].values()))["nodes"].insert(-1, [*node, None]))


NAMING_CODE = {
    "a function of the system's": calling("function posix:mknod"),
    "a function that the host imports": calling("function comfy.utils:os.system"),
    "another function of the host's": calling("function comfy.utils:save_torch_file"),
    "a way out of the block": calling("layer attn.__class__"),
    "an operator of another library": calling("operator torch.ops:aten.from_file"),
    "a function as a named tuple": in_the_graph(
        lambda graph: graph.update(result=["named tuple", "builtins:open", ["str", "made"], ["str", "w"]])
    ),
    "a class among the example's arguments": lambda manifest: manifest["traces"][0]["example"].update(
        arguments='["object", "subprocess:Popen", []]'
    ),
    "a closure of the system's": in_the_graph(
        lambda graph: call_of(graph)["arguments"].append(["closure", "os:f.<locals>.g", ["tuple"]])
    ),
    "a target in the configuration": lambda manifest: manifest["spec"]["architecture"]["config"]["arguments"].update(
        target="os.system"
    ),
    "no JSON": lambda manifest: manifest["traces"][0].update(program="{"),
}
# An earlier release's graph is never run, so it need not be whole.
BROKEN = {
    "an operator that writes files": with_node("aten.from_file.default", ["made"], {}),
    "a function of Python's": with_node("builtins.open", ["made"], {}),
    "code as a keyword, which FX would put into its source": with_node("aten.neg.default", [], {"a=print(), b": 1}),
    "an attribute of PyTorch's as a constant": with_node("aten.neg.default", [{"torch": "load"}], {}),
    "a value from later on": with_node("aten.neg.default", [{"value": 99}], {}),
    "no nodes": in_the_graph(lambda graph: graph.pop("nodes")),
    "a lost part": in_the_graph(lambda graph: graph["subgraphs"].popitem()),
    "a lost result": in_the_graph(lambda graph: graph.update(results=[999] * len(graph["results"]))),
    "an unknown size": in_the_graph(lambda graph: graph["sizes"]["guards"].append(["Exec", "s0"])),
    "an unknown reason": lambda manifest: manifest["traces"][0].update(program="", reason=["NO_SUCH_CODE"]),
}
CASES = [(True, name) for name in NAMING_CODE | BROKEN] + [(False, name) for name in NAMING_CODE]


@pytest.mark.parametrize("with_checksum", [True, False])
@pytest.mark.parametrize(("is_todays", "forgery"), CASES)
def test_it_is_refused_as_damaged(own_store, is_todays, forgery, with_checksum, capsys):
    shutil.copytree(EARLIER, own_store.home)
    (path,) = own_store.home.glob("engines/*/manifest.json")
    del (manifest := json.loads(path.read_bytes()))["checksum"]
    manifest["traces"] = [json.loads(todays_trace())] if is_todays else manifest["traces"]
    assert Manifest.parse(json.dumps(manifest).encode()).is_outdated != is_todays
    (NAMING_CODE | BROKEN)[forgery](manifest)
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
