"""`trt-builder export`."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_pipelines import picture, render, sdxl

from trt_builder.cli.export import onnx_file
from trt_builder.models.accuracy import LIMIT, relative_error

OPTIMUM = Path(sys.prefix, "optimum")


@pytest.mark.thorough
def test_optimum_makes_the_same_image_from_the_files(command, folders, tmp_path):
    if not OPTIMUM.is_dir():
        pytest.skip("OPTIMUM IS ABSENT, so no image was made from exported files. `make test` installs it.")
    result = command("export", folders / "sdxl", tmp_path / "out", "--dtype", "float32", "--text-encoders", "--vae")
    assert len(result["models"]) == 5 and all(row["relative_error"] < 1e-4 for row in result["models"])
    picture().resize((88, 120)).save(tmp_path / "start.png")
    script, environment = Path(__file__).with_name("with_optimum.py"), os.environ | {"PYTHONPATH": str(OPTIMUM)}
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True)
    import diffusers

    plain, images = sdxl().to("cpu", torch.float32), load_file(tmp_path / "images.safetensors")
    assert relative_error(images["drawn"], render(plain, width=72, height=104)) < 1e-3
    redrawn = render(
        diffusers.AutoPipelineForImage2Image.from_pipe(plain), image=picture().resize((88, 120)), strength=0.7
    )
    assert relative_error(images["redrawn"], redrawn) < 1e-3


@pytest.mark.thorough
def test_float16_with_external_data(command, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_EMBEDDED_BYTES", 1000)
    (row,) = command("export", folders / "sdxl", tmp_path / "out ü")["models"]
    assert 1e-5 < row["relative_error"] < LIMIT
    assert sorted(path.name for path in tmp_path.glob("**/*.*")) == ["config.json", "model.onnx", "model.onnx_data"]
    path = tmp_path / "out ü/unet/model.onnx"
    onnx.checker.check_model(path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert {each.name: (each.type, each.shape) for each in onnxruntime.InferenceSession(path).get_inputs()} == {
        "sample": ("tensor(float16)", ["batch_size", 4, "height", "width"]),
        "timestep": ("tensor(float)", []),
        "encoder_hidden_states": ("tensor(float16)", ["batch_size", "sequence_length", 64]),
        "text_embeds": ("tensor(float16)", ["batch_size", 32]),
        "time_ids": ("tensor(float16)", ["batch_size", 6]),
    }


def test_a_result_that_fails_its_check_leaves_nothing(command, folders, tmp_path):
    import shutil

    shutil.copytree(folders / "sd/unet", tmp_path / "model/unet")
    file = tmp_path / "model/unet/diffusion_pytorch_model.safetensors"
    weights = {name: weight.float() for name, weight in load_file(file).items()}
    save_file(weights | {"conv_out.weight": weights["conv_out.weight"] * 1e8}, file.with_name("new"))
    file.with_name("new").replace(file)
    assert "Try --dtype float32" in command("export", tmp_path / "model", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_folder_in_use_is_left_alone(command, folders):
    assert "is in use" in command("export", folders / "sd", folders)
