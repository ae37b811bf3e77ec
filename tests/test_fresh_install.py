"""Installs as users do them, from the commit that is checked out. They need the package index: `make test-install`."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch
from comfy_server import PACK_FILES, PACK_NAME, serve, workflow
from machine import LATENT_TOLERANCE, ON_GPU

from trt_builder.hosts.comfyui.headless import PACK
from trt_builder.models.accuracy import relative_error

OURS = re.compile(r"(__editable__.*)?(trt_builder|tensorrt|onnx|polygraphy|platformdirs|pip\b|uv\b)")

needs_the_index = pytest.mark.skipif("TEST_INSTALL" not in os.environ, reason="`make test-install` runs these.")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fresh_python(folder, *options):
    """A new environment that has the host's packages, as links, and none of ours."""
    run(sys.executable, "-m", "venv", *options, folder)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not OURS.match(entry.name) and not entry.name.startswith("setuptools") and not (own / entry.name).exists():
            (own / entry.name).symlink_to(entry)
    return Path(sysconfig.get_path("scripts", vars={"base": folder}), "python")


def versions(python):
    return {each["name"]: each["version"] for each in json.loads(run(python, "-m", "pip", "list", "--format=json"))}


@pytest.fixture
def checkpoint(comfyui_root, tmp_path):
    from workflow import write_small

    return write_small(tmp_path / "small.safetensors")


def test_without_tensorrt_the_host_starts_and_a_run_names_the_command(comfyui_root, checkpoint, tmp_path):
    python = fresh_python(tmp_path / "env", "--without-pip")
    (own,) = (tmp_path / "env").rglob("site-packages")
    (own / "platformdirs").symlink_to(Path(sysconfig.get_path("purelib"), "platformdirs"))
    with serve(comfyui_root, tmp_path / "base", checkpoint, with_pack=True, python=python) as server:
        assert server.ask("/object_info/TensorRTUNetLoader") and server.ask("/trt_builder/engines") == {"engines": []}
        status = server.result(server.queue(workflow(build={"backend": "tensorrt"}, loader={})))["status"]
        said = server.ask("/trt_builder/status")["nodes"]["build"]
        assert status["status_str"] == "success"
        assert re.search(r"not installed. Run: \S+ -m pip install tensorrt-rtx-cu", said)
        assert server.result(server.queue(workflow(loader={})))["status"]["status_str"] == "success"
        assert "-m pip install" in server.ask("/trt_builder/status")["nodes"]["loader"] or ON_GPU


@needs_the_index
def test_as_the_manager_installs(comfyui_root, checkpoint, tmp_path):
    python, pack = fresh_python(tmp_path / "env ü"), tmp_path / "base" / "custom_nodes" / PACK_NAME
    before = versions(python)
    run("git", "clone", PACK, pack)
    run(python, "-m", "pip", "install", "-r", "requirements.txt", cwd=pack)
    assert "installing tensorrt-rtx-cu" in run(python, "install.py", cwd=pack)
    after = versions(python)
    assert before.items() <= after.items()
    assert "nothing to install" in run(python, "install.py", cwd=pack) and versions(python) == after
    assert not run("git", "status", "--porcelain", cwd=pack)
    if not ON_GPU:  # Without a card, only this runs plans.
        run(python, "-m", "pip", "install", "onnxruntime")
    with serve(comfyui_root, tmp_path / "base", checkpoint, with_pack=False, python=python) as server:
        results = [
            server.result(server.queue(each)) for each in (workflow(), workflow(build={"wait": True}, loader={}))
        ]
        expected, actual = (torch.tensor(result["outputs"]["show"]["latent"]) for result in results)
        assert relative_error(actual, expected) < LATENT_TOLERANCE
        assert re.match(r"(.* )?\d+% on the engine", server.ask("/trt_builder/status")["nodes"]["loader"])


@needs_the_index
def test_with_uv_and_no_pip(tmp_path):
    python, pack = fresh_python(tmp_path / "env ü", "--without-pip"), tmp_path / "the pack"
    run("git", "clone", PACK, pack)
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path / "uv", "uv")
    with_uv = os.environ | {"PATH": f"{tmp_path / 'uv' / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    with_uv["UV_SYSTEM_CERTS"] = "1"
    assert "installing tensorrt-rtx-cu" in run(python, pack / "install.py", env=with_uv)
    assert "nothing to install" in run(python, pack / "install.py", env=with_uv)
    code = "from trt_builder.core.packages import install_command; print(install_command('onnx'))"
    assert run(python, "-c", code, cwd=pack, env=with_uv).startswith("uv pip install --python ")


@needs_the_index
def test_the_registrys_package_passes_its_checks_and_has_no_tests(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(tmp_path / "env/bin/pip", "install", "comfy-cli")
    run("git", "clone", PACK, pack := tmp_path / "pack")
    comfy = tmp_path / "env/bin/comfy", "--skip-prompt", "--no-enable-telemetry", "node"
    quiet = os.environ | {"HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
    said = subprocess.run([*comfy, "validate"], cwd=pack, env=quiet, capture_output=True, text=True, check=True)
    assert "All validation checks passed" in said.stdout + said.stderr and "Warning" not in said.stdout + said.stderr
    run(*comfy, "pack", cwd=pack, env=quiet)
    packed = {name.partition("/")[0] for name in zipfile.ZipFile(pack / "node.zip").namelist()}
    assert packed >= {*PACK_FILES, "install.py", "requirements.txt", "LICENSE"} and not packed & {"tests", ".ci"}


@needs_the_index
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_runs_its_demo_outside_the_checkout(source, tmp_path):
    python, place = fresh_python(tmp_path / "env"), f"git+file://localhost{PACK.as_uri().removeprefix('file://')}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, place)
        place = next(tmp_path.glob("*.whl")).as_uri()
    run(python, "-m", "pip", "install", f"trt-builder[demo] @ {place}")
    result = json.loads(run(python.with_name("trt-builder"), "demo", "--json", cwd=tmp_path))
    assert result["relative_error"] < LATENT_TOLERANCE and (result["plan_runs"] > 0 or ON_GPU)
