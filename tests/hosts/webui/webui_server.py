"""The real WebUI or Forge, in its own Python, on loopback and the CPU, with a data folder of its own."""

import base64
import io
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy
from loopback import Client, free_port, running
from PIL import Image

from trt_builder.hosts.comfyui.headless import PACK
from trt_builder.hosts.webui.installs import kind_of

EXTENSION = "TRT-Builder"
SETTINGS = {"live_previews_enable": False, "samples_save": False, "grid_save": False, "return_grid": False}
# A request's override of a setting is undone only if the setting has been stored.
SETTINGS |= {"token_merging_ratio": 0.0, "lora_functional": False}
SETTINGS |= {"sd_model_checkpoint": "small.safetensors", "forge_preset": "sd", "auto_launch_browser": "Disable"}
SETTINGS |= {"control_net_no_detectmap": True}
SETTINGS |= {"VERSION_UID": "PY313"}  # Without it, Neo asks for a clean install.
FLAGS = "--skip-prepare-environment --skip-torch-cuda-test --api --no-hashing"
OLDER_FLAGS = "--do-not-download-clip --no-download-sd-model --no-half --use-cpu all"
OWN_FLAGS = {"webui": OLDER_FLAGS, "forge": f"{OLDER_FLAGS} --always-cpu", "neo": "--cpu --skip-version-check"}
OWN_FLAGS |= {"classic": "--always-cpu --no-half --skip-version-check"}


def python_of(root):
    return next(path for name in ("bin/python", "Scripts/python.exe") if (path := root / "venv" / name).exists())


def copy_files(data):
    folder = data / "extensions" / EXTENSION
    for name in ("scripts", "trt_builder", "nodes"):
        shutil.copytree(PACK / name, folder / name)
    for name in ("__init__.py", "install.py", "requirements.txt"):
        shutil.copy(PACK / name, folder)
    return folder


def install(root, data):
    """As Install from URL does: the files, and then install.py. Returns the command, to run it again."""
    command = [python_of(root), copy_files(data) / "install.py"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(root)})
    return command


def write_models(root, data):
    subprocess.run([python_of(root), Path(__file__).with_name("seeded_models.py"), root, data / "models"], check=True)


class Host(Client):
    def __init__(self, root, data):
        super().__init__(free_port())
        self.kind, self.data = kind_of(root) or "classic", data
        self.is_forge = self.kind != "webui"

    def set(self, **settings):
        self.ask("/sdapi/v1/options", settings)

    def said(self):
        """What the console has shown since the last request for an image began."""
        return (self.data / "server.log").read_bytes()[self._shown :].decode(errors="replace")

    def generate(self, task="txt2img", **changes):
        """The images as one array, and the info text."""
        request = {"prompt": "a cat", "seed": 1, "steps": 3, "sampler_name": "Euler", "width": 64, "height": 64}
        self._shown = (self.data / "server.log").stat().st_size
        answer = self.ask(f"/sdapi/v1/{task}", request | changes)
        images = [Image.open(io.BytesIO(base64.b64decode(image))) for image in answer["images"]]
        return numpy.stack(images).astype(float), json.loads(answer["info"])["infotexts"][0]


@contextmanager
def serve(root, data, *flags):
    host = Host(root, data)
    (data / "config.json").write_text(json.dumps(SETTINGS))
    command = [python_of(root), "launch.py", *FLAGS.split(), "--port", str(host.port), "--data-dir", data, *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRT_BUILDER", "PYTHONP"))}
    environment |= {"HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "False", "SD_WEBUI_RESTARTING": "1"}
    command += OWN_FLAGS[host.kind].split()
    log, environment["PYTHONUNBUFFERED"] = data / "server.log", "1"
    # A request that comes while the host is starting makes it fail.
    with running(command, log, lambda: b"Startup time" in log.read_bytes(), cwd=root, env=environment):
        yield host
