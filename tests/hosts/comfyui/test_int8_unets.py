"""UNets in INT8. The truth is ComfyUI alone, with the file that `quantize` writes."""

import re
from dataclasses import replace

import pytest
import torch
from machine import DEVICE, ON_GPU, assert_ran_on_plans
from safetensors.torch import load_file, save_file
from test_passing_through import assert_passes_through
from workflow import build, load_checkpoint, loader, prompt, report, sample, with_lora

from trt_builder.backends.attention import lossy
from trt_builder.bench.fixtures import comfyui_unets, comfyui_workflows
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.weights.quantizing import in_int8, quantize_file
from trt_builder.models.accuracy import relative_error

pytest.importorskip("triton", reason="TRITON IS ABSENT.")
# Each side rounds its own inputs, and CFG multiplies the difference.
NEAR = 0.05


@pytest.fixture(scope="module")
def narrow_file(checkpoint_file):
    quantize_file(checkpoint_file, target := checkpoint_file.with_name("int8.safetensors"))
    return target


def build_rounded(model):
    return build(model, precision="int8", backend="torch" if ON_GPU else "auto")


def rounded(model):
    build_rounded(model)
    return loader(model, precision="int8")


def assert_as_from_the_file(fast, narrow, **changes):
    actual = sample(fast, **changes)
    assert report(fast).engines and not report(fast).pytorch and Code.OTHER_SETTINGS not in report(fast).codes
    assert relative_error(actual, sample(narrow, **changes)) < NEAR
    return actual


def test_the_copy_runs_as_one_graph_and_the_original_leaves_the_card(dynamic_vram, checkpoint_file, narrow_file, bound):
    model, narrow = load_checkpoint(checkpoint_file), load_checkpoint(narrow_file)
    before, fast = sample(model), rounded(model)
    plain = assert_as_from_the_file(fast, narrow)
    assert 1e-4 < relative_error(plain, before) < 0.1 and report(fast).replays
    assert ON_GPU or bound["ff.net.2.weight"] == torch.int8
    assert not model.loaded_size() and fast.model_size() == narrow.model_size()
    for change in (with_lora, comfyui_workflows.with_cross_attention_patch):
        actual = assert_as_from_the_file(change(fast), change(narrow))
        assert relative_error(actual, plain) > 2 * relative_error(actual, sample(change(narrow)))


def test_only_the_tuner_at_this_precision_tries_the_hosts_attention(classic_vram, checkpoint_file):
    engine = running.store().open(build_rounded(load_checkpoint(checkpoint_file)))
    choice = next(each for each in engine.choices if each.part == "attention")
    assert choice.tactic not in [each.name for each in lossy.TACTICS]
    for precision, expected in (("int8", ["int8_attention"]), ("default", [])):
        spec = replace(engine.spec, precision=precision)
        assert [each.name for each in lossy.TACTICS if each.suits(spec, None, choice, DEVICE)] == expected


@pytest.mark.thorough
def test_the_file_needs_no_precision(classic_vram, narrow_file):
    narrow = load_checkpoint(narrow_file)
    assert build(narrow).startswith("sd1int8-")
    assert_as_from_the_file(fast := loader(narrow), narrow)
    assert_ran_on_plans(report(fast))


def test_a_control_lora_gets_the_values_of_the_weights(classic_vram, checkpoint_file):
    from comfy.controlnet import ControlLora

    model, cpu = load_checkpoint(checkpoint_file), torch.device("cpu")
    own = comfyui_unets.controlnet_weights(comfyui_unets.CONFIGS["small"], cpu, 4)
    own = {name: x for name, x in own.items() if not re.search(r"(input_blocks|middle_block)\.", name)}
    own = {name.removeprefix("control_model."): x for name, x in own.items()}
    control = ControlLora(own).set_cond_hint(torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(1)))
    prompts = {"positive": prompt(1, control=control), "negative": prompt(2, control=control)}
    expected, without = sample(model, **prompts), sample(model)
    actual = sample(fast := rounded(model), **prompts)
    assert report(fast).engines and relative_error(actual, expected) < relative_error(without, expected) / 4


def test_a_file_with_other_layers_in_int8_passes_through(narrow_file, tmp_path):
    tensors = load_file(narrow_file)
    path = next(name for name in tensors if name.endswith("attn2.to_k.weight")).removesuffix(".weight")
    save_file(tensors | in_int8(path, tensors[f"{path}.weight"]), tmp_path / "other.safetensors")
    assert_passes_through(load_checkpoint(tmp_path / "other.safetensors"), "INT8 as precision 'int8' makes it")
