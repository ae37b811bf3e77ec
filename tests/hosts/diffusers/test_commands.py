"""`trt-builder build` and `generate`."""

import socket
import time

import diffusers
import numpy
import pytest
import torch
from machine import DEVICE, DTYPE, LATENT_TOLERANCE
from PIL import Image
from safetensors.torch import save_file
from small_pipelines import picture, render, sd, sdxl

import trt_builder
from trt_builder import Profile, cli
from trt_builder.core.errors import BadCheckpoint, BuildFailed
from trt_builder.hosts.diffusers.checkpoints import Checkpoint
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS

QUICK = "--steps", 4, "--guidance", 3, "--seed", 1


def assert_shows(path, expected):
    levels = torch.from_numpy(numpy.array(Image.open(path))).permute(2, 0, 1) / 255
    assert relative_error(levels, expected[0]) < LATENT_TOLERANCE + 0.004  # It has 8 bits.


def test_build_prepares_what_accelerate_needs(command, folders, shared_store):
    result = command("build", folders / "sd", "--size", "128 \N{MULTIPLICATION SIGN} 128", "--size", "128X64")
    sizes = sorted(tuple(row["name"].split("-")[:2]) for row in result["engines"])
    assert sizes[:2] == [("unet", "128x128"), ("unet", "128x64")] and [name for name, _ in sizes[2:]] == ["vaedecoder"]
    assert "100%" in command.stderr
    loaded = diffusers.DiffusionPipeline.from_pretrained(folders / "sd", torch_dtype=DTYPE).to(DEVICE)
    trt_builder.accelerate(loaded, profile=Profile.of(128, 64), wait=False)
    assert not JOBS.pending(shared_store)


def test_generate(command, folders, tmp_path):
    result = command("generate", folders / "sd", "a <cat> ü", "-o", tmp_path / "a.png", *QUICK)
    assert_shows(tmp_path / "a.png", render(sd(), prompt="a <cat> ü", num_inference_steps=4))
    assert result["seconds"].keys() == {"load", "build", "encode prompt", "denoise", "decode", "save"}
    assert "4 calls" in result["report"] and "PyTorch:" not in result["report"]
    assert Image.open(tmp_path / "a.png").text["parameters"].startswith("a <cat> ü\nSteps: 4")


def test_generate_from_an_image_with_a_refiner(command, folders, tmp_path):
    picture().save(tmp_path / "start.png")
    options = "--init-image", tmp_path / "start.png", "--refiner", folders / "sdxl", "--refiner-start", 0.6
    result = command("generate", folders / "sdxl", "a cat", "-o", tmp_path / "a.png", *options, *QUICK)
    plain = diffusers.AutoPipelineForImage2Image.from_pipe(sdxl())
    common = {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(1)}
    latent = render(plain, **common, image=picture(), strength=0.75, denoising_end=0.6, output_type="latent")
    assert_shows(tmp_path / "a.png", render(plain, **common, image=latent, denoising_start=0.6))
    assert {"encode image", "refine"} < result["seconds"].keys() and "Refiner: Engine" in result["report"]


class Payload:
    def __reduce__(self):
        return print, ("the pickle ran",)


def test_a_pickle_with_code_is_refused(command, tmp_path):
    torch.save({"model.diffusion_model.input_blocks.0.0.weight": Payload()}, tmp_path / "a.ckpt")
    assert "could run code" in command("build", tmp_path / "a.ckpt") and "the pickle ran" not in command.stderr


def test_files_that_are_no_checkpoint(command, folders, tmp_path):
    save_file({"lora_unet.weight": torch.zeros(64)}, tmp_path / "lora.safetensors")
    (tmp_path / "half.safetensors").write_bytes((tmp_path / "lora.safetensors").read_bytes()[:-9])
    assert "has no UNet" in command("build", tmp_path / "lora.safetensors")
    assert "download it again" in command("build", tmp_path / "half.safetensors")
    assert "no unet/config.json" in command("build", tmp_path)
    assert "There is nothing at" in command("build", tmp_path / "absent")
    assert "no ComfyUI" in command("build", folders / "sd", "--comfyui", tmp_path)


@pytest.mark.parametrize("name", ["a.SAFETENSORS", "a.sft", "old.ckpt"])
def test_an_intact_file_loads_whatever_its_suffix(folders, tmp_path, name):
    from trt_builder.core.errors import BadCheckpoint
    from trt_builder.cuda.torch_api import VERSION
    from trt_builder.hosts.diffusers.checkpoints import Checkpoint

    weights = {"model.diffusion_model.input_blocks.0.0.weight": torch.ones(4, dtype=torch.bfloat16)}
    if name.endswith("ckpt"):
        torch.save({"state_dict": weights}, tmp_path / name, _use_new_zipfile_serialization=False)
        if VERSION >= (2, 16):
            with pytest.raises(BadCheckpoint, match=r"before PyTorch 1\.6"):
                Checkpoint(tmp_path / name, folders / "sd" / "model_index.json").stored_dtype()
            torch.save({"state_dict": weights}, tmp_path / name)
    else:
        save_file(weights, tmp_path / name)
    assert Checkpoint(tmp_path / name, folders / "sd" / "model_index.json").stored_dtype() == torch.bfloat16


def test_options_as_people_type_them(command, folders, own_store, tmp_path):
    assert "There is no store at" in command("verify", "--store", tmp_path / "absent")
    (tmp_path / "file").touch()
    assert "cannot be read" in command("verify", "--store", tmp_path / "file")
    assert command("verify", "--store", f'"{tmp_path}" ') == {"store": str(tmp_path), "ok": True, "engines": []}
    options = cli._parser().parse_args(["build", "x", "--backend", "TensorRT", "--precision=FP8", "--dtype", "fp16"])
    assert (options.backend, options.precision, options.dtype) == ("tensorrt", "fp8", "float16")
    for config in (tmp_path / "absent", tmp_path):
        assert "--config" in command("build", folders / "sd", "--config", config)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in command("ui", "--port", taken.getsockname()[1])


def test_a_failed_build_tells_its_error_once(command, folders, own_store, monkeypatch, caplog):
    def full(*arguments):
        time.sleep(0.5)
        raise BuildFailed("The disk is gone.")

    monkeypatch.setattr("trt_builder.service.jobs.run_child", full)
    assert "The disk is gone" in command("build", folders / "sd")
    assert (command.stderr + caplog.text).count("The disk is gone") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--size", "512-1024"), "is a range"),
        (("--size", "500x500"), "Use 496 or 504"),
        (("--guidance", "nan"), "finite"),
        (("--output", "a.jpg"), "end in .png"),
        (("--output", "kept.png"), "--overwrite"),
        (("--init-image", "kept.png"), "cannot be read"),
        (("--init-image", "kept.png", "--strength", 0.01), "No step is left"),
        (("--refiner", "."), "Only SDXL"),
    ],
)
def test_generate_names_a_mistake(command, folders, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept.png").write_text("mine")
    assert message in command("generate", folders / "sd", "a cat", *options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("width", ['"32"', "null", "32.0"])
def test_a_configuration_with_a_value_of_the_wrong_type(tmp_path, width):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text(f'{{"block_out_channels": [{width}, 64, 64, 64]}}')
    with pytest.raises(BadCheckpoint, match=r"cannot be loaded .*download it again"):
        Checkpoint(tmp_path).architectures("float16")
