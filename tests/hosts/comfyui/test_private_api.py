"""The list of ComfyUI's names is whole, and a name that a release lacks turns off just its feature."""

import ast
import re
from pathlib import Path

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans
from small_models import FLUX, assert_same
from workflow import build, load_checkpoint, loader, report, sample

from trt_builder.hosts.comfyui import private_api
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.models.accuracy import relative_error

pytestmark = pytest.mark.each_comfyui
FOLDER = Path(private_api.__file__).parent
# These make the benchmark's models and baselines, or read files for a command.
NOT_IN_A_WORKFLOW = {"checkpoints", "features", "headless", "quantizing", "sampling", "private_api"}
SOURCES = [x for x in FOLDER.glob("*.py") if x.stem not in NOT_IN_A_WORKFLOW and not x.stem.startswith("seeded")]
TABLES = [table for feature in private_api.FEATURES for table in (feature.names, feature.words)]
LISTED = {word for table in TABLES for entry in table.items() for word in re.findall(r"\w+", " ".join(entry))}


def used_in(file):
    """What it imports from the host or reads of its modules, and each private attribute of another's object."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    imports = (x for x in nodes if isinstance(x, ast.ImportFrom) and not x.level and x.module.startswith("comfy"))
    imported = {alias.name for each in imports for alias in each.names}
    yield from imported
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            if owner in imported or (owner != "self" and re.match("_[a-z]", node.attr)):
                yield node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_v\w*|_p(in|refetch)\w*|_full\w*", str(node.value)):
            yield node.value


def test_every_name_is_listed():
    pytorchs = {*dir(torch.nn.Module()), "_make", "__file__"}
    assert not {name for file in SOURCES for name in used_in(file)} - LISTED - pytorchs


def test_this_comfyui_has_them_all():
    assert private_api.finding().ok, private_api.finding().text


@pytest.fixture
def lacking(monkeypatch):
    """The host's own code still needs its names, so the list asks for one more."""

    def add(feature, name="renamed_in_a_later_release"):
        monkeypatch.setitem(feature.names, "comfy.ops", f"{feature.names.get('comfy.ops', '')} {name}")
        private_api.missing.cache_clear()

    yield add
    private_api.missing.cache_clear()


def test_other_parameters_count_as_another_name(lacking):
    lacking(private_api.DYNAMIC_VRAM, "cast_bias_weight(layer,input)")
    assert private_api.missing(private_api.DYNAMIC_VRAM) == ("comfy.ops.cast_bias_weight",)
    finding = private_api.finding()
    assert not finding.ok and "comfy.ops.cast_bias_weight, models under dynamic VRAM run in PyTorch" in finding.text


@pytest.mark.parametrize("feature", ["LOADER", "UNETS", "DYNAMIC_VRAM"])
def test_a_model_that_needs_the_feature_runs_in_pytorch_and_the_node_names_the_name(
    dynamic_vram, model, lacking, feature
):
    lacking(getattr(private_api, feature))
    assert relative_error(sample(loader(model, "use PyTorch")), sample(model)) < LATENT_TOLERANCE
    assert "comfy.ops.renamed_in_a_later_release" in text_of("7") and "on the engine" not in text_of("7")


def test_other_models_keep_their_engines(classic_vram, lacking):
    for feature in ("UNETS", "DYNAMIC_VRAM", "QUANTISED", "INT8_COPIES", "CONTROLNETS", "VAES", "QUEUE", "MEASURING"):
        lacking(getattr(private_api, feature))
    FLUX.build(model := FLUX.load())
    assert_same(FLUX.sample, loader(model), model)


@pytest.mark.parametrize("feature", ["CUDA_GRAPHS", "SHORT_LOADS", "END_OF_A_NODE"])
def test_plans_run_without_it(dynamic_vram, checkpoint_file, lacking, feature):
    build(model := load_checkpoint(checkpoint_file))
    lacking(getattr(private_api, feature))
    fast = loader(model)
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert bool(report(fast).replays) == (feature != "CUDA_GRAPHS")
