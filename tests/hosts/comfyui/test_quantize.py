"""`trt-builder quantize`."""

import json
import os
import signal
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
    assert "is cut short" in quantize(other)
    save_file({"weight": torch.ones(4, 4)}, other)
    assert "finds no diffusion model" in quantize(other)
    save_file(load_file(flux) | {"single_blocks.0.linear2.weight": torch.full((128, 640), torch.inf)}, other)
    assert "single_blocks.0.linear2 are not finite" in quantize(other)
    assert flux.read_bytes() == whole and set(tmp_path.iterdir()) == {flux, other}


def test_a_pickle_with_tied_weights_and_entries_that_are_no_tensors(quantize, flux, tmp_path):
    table = torch.nn.Parameter(torch.arange(12.0).view(3, 4))
    kept = {"one.weight": table, "tied.weight": table, "turned": table.T, "count": torch.tensor(7)}
    kept |= {"mask": torch.tensor([True, False, True]), "none": torch.empty(0, 2), "column": table[:, 1]}
    torch.save({"state_dict": load_file(flux) | kept | {"step": 3, "notes": "x"}, "epoch": 1}, tmp_path / "a.ckpt")
    after, expected = (load_file(quantize(source)["output"]) for source in (tmp_path / "a.ckpt", flux))
    assert after.keys() == expected.keys() | kept.keys()
    assert all(torch.equal(after[name], x) and after[name].dtype == x.dtype for name, x in (expected | kept).items())


def test_the_output_has_the_usual_permissions(quantize, flux, tmp_path):
    (tmp_path / "usual").touch()
    assert os.stat(quantize(flux)["output"]).st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(os.name == "nt", reason="It is killed in a fork.")
def test_what_a_killed_run_leaves_is_plain_to_see_and_the_next_run_takes_it_away(quantize, tmp_path, flux):
    import resource

    from trt_builder.hosts.comfyui.weights.quantizing import _write

    output = tmp_path / "out.safetensors"
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            _write(output, {"weight": torch.empty(1000)}, None)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert set(tmp_path.iterdir()) == {flux, tmp_path / "out.safetensors.partial"}
    quantize(flux, "-o", output)
    assert set(tmp_path.iterdir()) == {flux, output}
