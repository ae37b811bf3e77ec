"""Real TensorRT-RTX plans, which need no GPU to build."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

from trt_builder import Profile
from trt_builder.backends import tensorrt, tensorrt_library
from trt_builder.backends.onnx_graph import for_classic, specialise
from trt_builder.backends.tactic import InputRanges
from trt_builder.bench.fixtures.comfyui_unets import CONFIGS
from trt_builder.compiler import onnx_export as trace
from trt_builder.compiler.export import export_part
from trt_builder.compiler.factory import factory_for
from trt_builder.compiler.shape_analysis import EXPORT_CALL, ShapeAnalysis
from trt_builder.core.errors import BuildFailed
from trt_builder.core.host import Architecture
from trt_builder.core.profiles import CallShape
from trt_builder.models import FAMILIES
from trt_builder.store import Spec

CPU = torch.device("cpu")
PROFILE = Profile.of((512, 1024, 1536), (512, 1024, 1536), (1, 1, 4))
DIFFUSERS_SD15 = Architecture("diffusers", "diffusers-unet", "SD 1", "float16", {"cross_attention_dim": 768})
COMFYUI_SDXL = Architecture("comfyui", "ldm-unet", "SDXL", "float16", CONFIGS["sdxl"])

pytestmark = pytest.mark.skipif(
    tensorrt_library.installed() != tensorrt_library.RTX, reason="TENSORRT-RTX IS ABSENT. Run install.py."
)


@pytest.mark.parametrize("architecture", [DIFFUSERS_SD15, COMFYUI_SDXL], ids=str)
def test_every_part_of_a_full_size_model_builds_with_no_weights_in_it(architecture, request, tmp_path, monkeypatch):
    if architecture.host == "comfyui":
        request.getfixturevalue("comfyui_root")
        monkeypatch.setattr("comfy.cli_args.args.cpu", True)
    source, family = factory_for(architecture.host, {}), FAMILIES[architecture.family]
    network = source.network(architecture)
    analysis = ShapeAnalysis(network, family, lambda call: source.call(network, architecture, call))
    shapes = {(use.kind, use.part): use.shapes for use in analysis.uses(EXPORT_CALL)}
    choices = analysis.choices(Spec(architecture, PROFILE, PROFILE.usual_call, None))
    for part in family.parts:
        first = next(choice for choice in choices if choice.part == part.name)
        graph = export_part(architecture, network.get_submodule(first.block), part, shapes[first.kind, part.name])
        assert all(len(constant.raw_data) < 1024 for constant in onnx.load_from_string(graph).graph.initializer)
        alike = [choice for choice in choices if (choice.block, choice.part) == (first.block, part.name)]
        assert len(alike) == (1 if part.name == "whole_block" else 2), "an exact plan and a ranged one"
        for choice in alike:
            plan = tensorrt.build(graph, InputRanges(choice.low, choice.usual, choice.high), CPU, tmp_path)
            assert 10_000 < len(plan) < 5_000_000


def test_an_unsupported_operator_is_an_error(tmp_path):
    value = onnx.helper.make_tensor_value_info
    node = onnx.helper.make_node("NoSuchOperator", ["operand0"], ["result0"])
    graph = onnx.helper.make_graph([node], "g", [value("operand0", 1, [2, 2])], [value("result0", 1, [2, 2])])
    with pytest.raises(BuildFailed, match="TensorRT refused"):
        tensorrt.build(onnx.helper.make_model(graph).SerializeToString(), InputRanges(*[((2, 2),)] * 3), CPU, tmp_path)


def probe_graph(layer, dtype="float16"):
    architecture = Architecture("probe", "probe", "probe", dtype, {})
    source, family = factory_for("probe", {}), FAMILIES["probe"]
    network = source.network(architecture)
    uses = ShapeAnalysis(network, family, lambda call: source.call(network, architecture, call)).uses(
        CallShape(2, 24, 40, 77)
    )
    (use,) = [use for use in uses if use.block == layer]
    return export_part(architecture, network.get_submodule(layer), family.part(use.part), use.shapes), use.shapes


@pytest.mark.parametrize("layer", ["conv_in", "norm_out"])
def test_the_exporter_of_pytorch_2_1_gives_graphs_that_build(layer, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "USES_TORCHSCRIPT", True)
    graph, shapes = probe_graph(layer)
    assert onnx.load_from_string(graph).opset_import[0].version == 17
    ranges = InputRanges(*[shapes] * 3)
    for each in (graph, for_classic(specialise(graph, ranges))):
        assert len(tensorrt.build(each, ranges, CPU, tmp_path)) > 1000
    for node in onnx.load_from_string(each).graph.node:
        assert node.op_type != "Conv" or onnx.helper.get_node_attr_value(node, "kernel_shape") == [3, 3]


def test_the_path_for_classic_tensorrt_touches_no_removed_flag(tmp_path):
    graph, shapes = probe_graph("norm_out", "bfloat16")
    widened = onnx.shape_inference.infer_shapes(onnx.load_from_string(for_classic(graph)), strict_mode=True).graph
    (norm,) = [node for node in widened.node if node.op_type == "InstanceNormalization"]
    assert {each.type.tensor_type.elem_type for each in widened.value_info if each.name in norm.input} == {1}
    (tmp_path / "graph").write_bytes(graph)
    command = [sys.executable, Path(__file__).with_name("as_classic.py"), tmp_path / "graph", str(list(shapes[0]))]
    assert int(subprocess.check_output([*command, tmp_path]).split()[-1]) > 1000
