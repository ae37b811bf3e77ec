"""`trt-builder build`, from a single file."""

import json
import subprocess
import sys

import diffusers
import torch
from machine import ON_GPU, assert_ran_on_plans
from safetensors.torch import load_file
from workflow import loader, report, sample

from trt_builder.hosts import targets
from trt_builder.hosts.diffusers.describe import describe


def test_the_loader_finds_what_was_built_for_comfyui(comfyui_root, checkpoint_file, model):
    options = ["--comfyui", comfyui_root, "--size", "80x48", "--no-tune", "--json", *["--cpu"] * (not ON_GPU)]
    command = [sys.executable, "-m", "trt_builder", "build", checkpoint_file, *options]
    (engine,) = json.loads(subprocess.check_output(command))["engines"]
    fast = loader(model)
    sample(fast, width=80, height=48)
    assert_ran_on_plans(report(fast))
    assert list(report(fast).engines) == [engine["name"]]


def test_a_file_or_a_pickle_of_weights_for_diffusers(checkpoint_file, shared_store, tmp_path):
    levels = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "mid_block_type": "UNetMidBlock2D"}
    levels |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "block_out_channels": (320, 320)}
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(**levels, layers_per_block=1, cross_attention_dim=768)
    unet.save_config(tmp_path / "unet")
    torch.save({"state_dict": load_file(checkpoint_file)}, tmp_path / "small.ckpt")
    for path in (checkpoint_file, tmp_path / "small.ckpt"):
        found = targets.for_diffusers(path, tmp_path, "float32", shared_store)
        assert found["unet"].architecture.id == describe(unet).id
