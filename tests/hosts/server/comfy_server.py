"""The real ComfyUI server, on loopback, with a base folder of its own."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from loopback import Client, free_port, running
from machine import ON_GPU, wait_until

from trt_builder.hosts.comfyui.headless import PACK

PACK_NAME = "TRT-Builder"
PACK_FILES = ("__init__.py", "pyproject.toml", "nodes", "trt_builder", "web", "workflows")


class Server(Client):
    def __init__(self, port, base):
        super().__init__(port)
        self.base = base

    def queue(self, workflow):
        return self.ask("/prompt", {"prompt": workflow})["prompt_id"]

    def result(self, prompt_id):
        return wait_until(lambda: self.ask(f"/history/{prompt_id}"), 600)[prompt_id]

    def run(self, workflow):
        """Gives the history's entry for a prompt that must succeed."""
        result = self.result(self.queue(workflow))
        assert result["status"]["status_str"] == "success", result["status"]
        return result


def nodes(**given):
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in given.items()}


def add_seeded_loaders(base, monkeypatch):
    """For a ComfyUI that starts from now on."""
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("seeded_loaders.py"), base / "custom_nodes")
    folders = map(str, (PACK / "tests", PACK / "tests" / "hosts" / "comfyui"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders), prepend=os.pathsep)


def workflow(side=64, seed=1, build=None, loader=None):
    """Without `build` and `loader`, it has no node of the pack."""
    given = {
        "checkpoint": ("CheckpointLoaderSimple", {"ckpt_name": "small.safetensors"}),
        "positive": ("SeededPrompt", {"seed": 1}),
        "negative": ("SeededPrompt", {"seed": 2}),
        "empty": ("EmptyLatentImage", {"width": side, "height": side, "batch_size": 1}),
        "show": ("ShowLatent", {"latent": ["sampler", 0]}),
    }
    model = ["checkpoint", 0]
    if build is not None:
        given["build"] = "BuildTRTEngine", {"model": model, "width": side, "height": side, **build}
        model = ["build", 0]
    if loader is not None:
        given["loader"] = "TensorRTUNetLoader", {"model": model, **loader}
        model = ["loader", 0]
    links = {"model": model, "positive": ["positive", 0], "negative": ["negative", 0], "latent_image": ["empty", 0]}
    settings = {"seed": seed, "steps": 4, "cfg": 7.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
    given["sampler"] = "KSampler", links | settings
    return nodes(**given)


@contextmanager
def serve(root, base, checkpoint, with_pack, python=sys.executable, port=None, store=None, before=()):
    """`before` is a command that runs its Python."""
    for folder in ("models/checkpoints", "custom_nodes", "user"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(checkpoint, base / "models/checkpoints")
    shutil.copy(Path(__file__).with_name("latent_nodes.py"), base / "custom_nodes")
    if with_pack and not (base / "custom_nodes" / PACK_NAME).exists():
        (base / "custom_nodes" / PACK_NAME).mkdir()
        for name in PACK_FILES:
            copy = shutil.copytree if (PACK / name).is_dir() else shutil.copy
            copy(PACK / name, base / "custom_nodes" / PACK_NAME / name)
    port = port or free_port()
    command = [
        *before,
        python,
        root / "main.py",
        "--listen",
        "127.0.0.1",
        "--port",
        str(port),
        "--base-directory",
        base,
    ]
    command += ["--database-url", "sqlite:///:memory:", "--disable-api-nodes", *([] if ON_GPU else ["--cpu"])]
    environment = {name: value for name, value in os.environ.items() if name != "TRT_BUILDER_HOME"}
    environment |= {"TRT_BUILDER_HOME": str(store)} if store else {}
    server = Server(port, base)
    with running(command, base / "server.log", lambda: server.answers("/system_stats"), cwd=base, env=environment):
        yield server
