"""`trt-builder quantize`."""

import json
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small_models import LOADABLE_FLUX as FLUX
from workflow import load_checkpoint, sample

from trt_builder.cli import main
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.models.accuracy import relative_error


@pytest.fixture
def quantize(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("trt_builder.hosts.comfyui.headless.start", lambda *_, **__: None)  # It runs already.

    def run(*arguments):
        code, said = main(["quantize", *map(str, arguments), "--json"]), capsys.readouterr()
        return said.err if code else json.loads(said.out)

    return run


@pytest.fixture
def flux(tmp_path):
    tensors = FLUX.load(torch.bfloat16).model.diffusion_model.cpu().state_dict()
    save_file(tensors, tmp_path / "my flüx.safetensors", {"title": "Mine"})
    return tmp_path / "my flüx.safetensors"


def test_comfyui_alone_samples_from_the_file(quantize, flux):
    result, output = quantize(f' "{flux}" '), flux.with_name("my flüx_int8.safetensors")
    assert result["output"] == str(output) and result["bytes"] < 0.6 * result["bytes_before"]
    model = load_diffusion_model(output)
    rotated = [x for x in model.model.modules() if getattr(x, "quant_format", None) and x.weight.params.convrot]
    assert len(rotated) == result["layers"] == 2 * 10 + 2 * 3
    assert 1e-4 < relative_error(FLUX.sample(model), FLUX.sample(load_diffusion_model(flux))) < 0.03
    with safe_open(output, "pt") as file:
        assert file.metadata() == {"title": "Mine"}
    assert "is quantised already" in quantize(output)


def test_a_checkpoint_keeps_all_but_its_blocks_matrices(quantize, checkpoint_file, tmp_path):
    before = load_file(checkpoint_file) | {"cond_stage_model.layers.0.weight": torch.ones(64, 64)}
    save_file(before, source := tmp_path / "whole.safetensors")
    result = quantize(source, "-o", f'"{tmp_path / "out.safetensors"}"')
    after = load_file(tmp_path / "out.safetensors")
    changed = [name for name in before if after[name].dtype == torch.int8]
    assert len(changed) == result["layers"] > 0 and all(name.startswith("model.diffusion_model.") for name in changed)
    assert all(torch.equal(after[name], before[name]) for name in before.keys() - set(changed))
    assert relative_error(sample(load_checkpoint(result["output"])), sample(load_checkpoint(source))) < 0.1


def test_mistakes_are_named_and_nothing_is_lost(quantize, flux, tmp_path):
    whole, other = flux.read_bytes(), tmp_path / "other.safetensors"
    other.write_bytes(whole[: len(whole) // 2])
    assert "would replace the original" in quantize(flux, "-o", flux, "--overwrite")
    assert "add --overwrite" in quantize(flux, "-o", other)
    assert "must end in .safetensors" in quantize(flux, "-o", tmp_path / "out.gguf")
    assert "There is no folder" in quantize(flux, "-o", tmp_path / "absent" / "out.safetensors")
    assert "is a folder" in quantize(tmp_path) and "There is nothing at" in quantize(tmp_path / "absent")
    assert "Is the file whole?" in quantize(other)
    save_file({"lora_up.weight": torch.ones(4, 4)}, other)
    assert "finds no diffusion model" in quantize(other)
    save_file(load_file(flux) | {"single_blocks.0.linear2.weight": torch.full((128, 640), torch.inf)}, other)
    assert "single_blocks.0.linear2 are not finite" in quantize(other)
    assert flux.read_bytes() == whole and set(tmp_path.iterdir()) == {flux, other}
