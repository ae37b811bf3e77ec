"""Whatever is given as a checkpoint is named for what it is, by each command and by the page."""

import io
import pickle
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save

from trt_builder.cli import main
from trt_builder.core.errors import BadCheckpoint, summary
from trt_builder.hosts import targets
from trt_builder.hosts.diffusers.checkpoints import Checkpoint


def pickled(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        opened.writestr("model.safetensors", "")
    return file.getvalue()


def named(*names):
    return {name: torch.ones(64) for name in names}


UNET = named("model.diffusion_model.input_blocks.0.0.weight")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 2132625894\n"
UNDER_ANY_NAME = {
    "is empty": b"",
    "nothing but zeros": bytes(10_000),
    "saved web page": b"\n<!doctype html>\n<html><title>Log in</title></html>",
    "Git LFS pointer": POINTER,
    "is a GGUF file": b"GGUF\3\0\0\0" + bytes(40),
    "is JSON": b'\xef\xbb\xbf{\r\n  "error": "Unauthorized"\r\n}',
    "is YAML": b"# SD 1.5\r\n\r\nmodel:\r\n  base_learning_rate: 1.0e-04\r\n",
    "is an image": b"\x89PNG\r\n\x1a\n" + bytes(40),
    "ZIP archive": archive(),
    "is neither": b"Entry not found",
    "is cut short: it has": save(UNET)[:-9],
    "cut short within its header": save(UNET)[:30],
    "is cut short.": pickled(UNET)[:-99],
}
MODELS = {
    "is a LoRA": named("diffusion_model.blocks.0.q.lora_A.weight", "diffusion_model.blocks.0.q.alpha"),
    "is a VAE": named("encoder.conv_in.weight", "decoder.conv_in.weight"),
    "is a text encoder": named("text_model.encoder.layers.0.mlp.fc1.weight"),
    "without named tensors": {},
}
CASES = [(suffix, data, said) for said, data in UNDER_ANY_NAME.items() for suffix in ("safetensors", "ckpt")]
CASES += [("safetensors", save(tensors), said) for said, tensors in MODELS.items()]
CASES += [("pt", pickled(tensors), said) for said, tensors in MODELS.items()]
CASES += [
    ("ckpt", save(UNET), "ends in .safetensors"),
    ("safetensors", pickled(UNET), "ends in .ckpt"),
    ("ckpt", pickled(torch.ones(3)), "without named tensors"),
    ("ckpt", pickled(torch.nn.Linear(2, 2)), "could run code"),
    ("ckpt", pickled(UNET, _use_new_zipfile_serialization=False)[:9], "cut short|before PyTorch 1.6"),
    ("pkl", pickle.dumps([1]), "damaged|before PyTorch 1.6"),
]


@pytest.mark.parametrize(("suffix", "data", "said"), CASES, ids=[f"{said} {suffix}" for suffix, _, said in CASES])
def test_a_file_is_named_for_what_it_is(comfyui_root, shared_store, tmp_path, capsys, monkeypatch, suffix, data, said):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("trt_builder.hosts.comfyui.headless.start", lambda *_, **__: None)  # It runs already.
    (path := tmp_path / f"model.{suffix}").write_bytes(data)
    with pytest.raises(BadCheckpoint, match=said) as raised:
        targets.for_diffusers(path, None, None, shared_store)
    with pytest.raises(BadCheckpoint, match=said):
        targets.for_comfyui(path, shared_store)
    assert str(raised.value).startswith(path.name) and "weights_only" not in str(raised.value)
    for command in (["build"], ["build", "--comfyui", str(comfyui_root)], ["quantize"]):
        assert main([*command, str(path)]) == 1
        assert capsys.readouterr().err.splitlines()[-1] == f"trt-builder: {raised.value}"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_folder_that_was_cloned_without_git_lfs(comfyui_root, shared_store, tmp_path, suffix):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text("{}")
    (tmp_path / "unet" / f"diffusion_pytorch_model.{suffix}").write_bytes(POINTER)
    for load in (Checkpoint(tmp_path).unet, lambda: targets.for_comfyui(tmp_path, shared_store)):
        with pytest.raises(BadCheckpoint, match=f"diffusion_pytorch_model.{suffix} is a Git LFS pointer"):
            load()


def test_pytorchs_advice_to_run_a_pickles_code_is_never_handed_on():
    with pytest.raises(pickle.UnpicklingError, match="weights_only") as raised:
        torch.load(io.BytesIO(pickled(torch.nn.Linear(2, 2))), weights_only=True)
    assert "weights_only" not in summary(raised.value) and "could run code" in summary(raised.value)
