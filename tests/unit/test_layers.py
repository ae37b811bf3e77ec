"""Imports point one way, and hosts and PyTorch's private API each stay in their folder."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "trt_builder"
LAYERS = (
    "cli bench, hosts, ui, service, compiler, runtime, backends, models, graph, weights, kernels, cuda, store, core"
)
RANKS = {name: rank for rank, names in enumerate(LAYERS.split(", ")) for name in names.split()}
HOSTS = r"comfy\w*|folder_paths|server|diffusers|transformers|peft|modules\w*|backend|ldm|sgm"
FILES = [path for folder in RANKS for path in (LIBRARY / folder).rglob("*.py")]


def imports_of(path, walk=ast.walk):
    package = ".".join(path.relative_to(LIBRARY.parent).parts[:-1])
    for node in walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def folder_of(path):
    return path.relative_to(LIBRARY).parts[0]


def test_every_folder_has_its_place():
    assert {path.parent.name for path in LIBRARY.glob("*/__init__.py")} == RANKS.keys()
    assert {path.name for path in LIBRARY.glob("*.py")} == {"__init__.py", "__main__.py"}


def test_imports_point_down():
    found = (
        (path, name.split(".")[1]) for path in FILES for name in imports_of(path) if name.startswith("trt_builder.")
    )
    upward = [(path, to) for path, to in found if to != "__version__" and RANKS.get(to, -1) < RANKS[folder_of(path)]]
    assert not upward


def test_no_two_modules_import_each_other_as_they_load():
    modules = {".".join(path.relative_to(LIBRARY.parent).with_suffix("").parts): path for path in FILES}
    needs = {
        name: {x.rpartition(".")[0] for x in imports_of(path, lambda tree: tree.body)} for name, path in modules.items()
    }
    assert set(TopologicalSorter(needs).static_order()) >= modules.keys()


def test_only_hosts_and_the_seeded_models_import_a_host():
    others = (path for path in FILES if folder_of(path) != "hosts" and path.parent.name != "fixtures")
    assert not [(path, x) for path in others for x in imports_of(path) if re.fullmatch(HOSTS, x.partition(".")[0])]


@pytest.mark.parametrize("look", [lambda path: path.read_text("utf-8"), lambda path: " ".join(imports_of(path))])
def test_only_cuda_names_a_private_part_of_torch(look):
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    assert not [path for path in FILES if folder_of(path) != "cuda" and private.search(look(path))]
