"""The recipes of docs/deployment.md, with a text encoder, a transformer and a VAE."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from comfy_server import PACK_NAME, add_seeded_loaders, nodes, serve
from machine import ON_GPU, wait_until
from workflow import write_small

from trt_builder.store import Store

pytestmark = pytest.mark.thorough
ON_ENGINES = {"encoding": ["engine"], "sampling": ["engine"], "decoding": ["engine"]}


def z_image(side=64, text="A lighthouse"):
    links = {"model": ["model", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    settings = {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return nodes(
        model=("SeededUNETLoader", {"file": "z_image"}),
        clip=("SeededCLIPLoader", {"file": "qwen_3_4b"}),
        vae=("SeededVAELoader", {"file": "ae"}),
        text=("CLIPTextEncode", {"clip": ["clip", 0], "text": text}),
        empty=("EmptySD3LatentImage", {"width": side, "height": side, "batch_size": 1}),
        sampler=("KSampler", links | settings),
        decode=("VAEDecode", {"samples": ["sampler", 0], "vae": ["vae", 0]}),
        save=("SaveImage", {"images": ["decode", 0], "filename_prefix": "saved"}),
    )


@pytest.fixture
def worker(comfyui_root, tmp_path, monkeypatch):
    checkpoint = write_small(tmp_path / "small.safetensors")
    monkeypatch.setenv("TRT_BUILDER_ALWAYS", "1")
    with ExitStack() as stack:

        def start(name, store, before=()):
            add_seeded_loaders(tmp_path / name, monkeypatch)
            return stack.enter_context(
                serve(comfyui_root, tmp_path / name, checkpoint, True, store=store, before=before)
            )

        yield start


def test_a_baked_store_serves_a_worker_that_cannot_write_it(comfyui_root, worker, tmp_path):
    base = worker("image", tmp_path / "unused").base
    (tmp_path / "portrait.json").write_text(json.dumps(z_image()))
    command = [sys.executable, base / "custom_nodes" / PACK_NAME / "trt_builder", "build", tmp_path / "portrait.json"]
    command += ["--comfyui", comfyui_root, "--store", tmp_path / "built", "--", "--base-directory", base]
    done = subprocess.run([*command, *["--cpu"] * (not ON_GPU)], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("): on ") == 3, done.stdout + done.stderr
    store = shutil.move(tmp_path / "built", tmp_path / "baked")
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    server = worker("worker", store, ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0))
    server.run(z_image(96, "Another prompt, and a longer one"))
    assert server.ask("/trt_builder/status")["last_run"]["ran_on"] == ON_ENGINES
    unet = z_image() | nodes(
        model=("SeededUNETLoader", {"file": "krea2"}), clip=("SeededCLIPLoader", {"file": "qwen3vl_4b"})
    )
    server.run(unet)
    wait_until(lambda: "cannot be written" in (server.base / "server.log").read_text("utf-8"), 60)


def test_workers_on_one_store_build_each_engine_once(worker, tmp_path):
    servers = [worker(name, tmp_path / "store") for name in "ab"]
    queued = [(server, server.queue(z_image(side))) for server, side in zip(servers, (64, 96), strict=True)]
    assert all(server.result(prompt)["status"]["completed"] for server, prompt in queued)
    for server in servers:
        wait_until(
            lambda server=server: {x["state"] for x in server.ask("/trt_builder/status")["jobs"]} == {"done"}, 600, 1
        )
    built = Store(tmp_path / "store").engines()
    for server in servers:
        server.run(z_image(80))
        assert server.ask("/trt_builder/status")["last_run"]["ran_on"] == ON_ENGINES
    assert len(built) == 3 and Store(tmp_path / "store").engines() == built
