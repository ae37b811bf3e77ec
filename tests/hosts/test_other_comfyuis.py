"""Runs the tests that are marked `each_comfyui` on each ComfyUI-* that lies beside the one under test."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trt_builder.core.packages import pip
from trt_builder.hosts.comfyui.headless import PACK, find_comfyui

MAIN = find_comfyui()
OTHERS = sorted(path.parent for path in MAIN.parent.glob(f"{MAIN.name}-*/main.py")) if MAIN else []
NEW = "test_todays_comfyui or test_private_api or sparse_node"
"""The tests of what a later release has gained. All that are marked would take CI ten minutes more."""


def own_packages(root):
    """Each release pins its own comfy-kitchen and comfy-aimdo."""
    pins = re.findall(r"^comfy-(?:kitchen|aimdo)==\S+", (root / "requirements.txt").read_text("utf-8"), re.MULTILINE)
    if not (folder := Path(sys.prefix, "hosts", "-".join(pins).replace("==", "-"))).exists():
        subprocess.run(pip("install", "--quiet", "--no-deps", "--target", str(folder), *pins), check=True)
    return folder


@pytest.mark.parametrize("root", OTHERS or [None], ids=lambda root: root and root.name)
@pytest.mark.parametrize("some", [NEW, pytest.param(f"not ({NEW})", marks=pytest.mark.thorough)], ids=["new", "rest"])
def test_on_another_release(root, some, tmp_path):
    if root is None:
        pytest.skip("NO NEWER COMFYUI IS PRESENT, so none was tested. Put one beside ComfyUI, as ComfyUI-newer.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TRT_BUILDER"))}
    environment |= {"COMFYUI_PATH": str(root), "PYTHONPATH": str(own_packages(root))}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}"]
    run = subprocess.run(
        [*command, "-m", "each_comfyui", "-k", some], cwd=PACK, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-8000:]
    assert re.search(r"\d+ passed", run.stdout.splitlines()[-1])


@pytest.mark.thorough
@pytest.mark.parametrize("root", OTHERS, ids=lambda root: root.name)
def test_two_releases_on_one_store_build_once_each(root, own_store):
    def at_once():
        paths = [str(PACK / "tests"), str(PACK / "tests" / "hosts" / "comfyui")]
        hosts = {MAIN: paths, root: [str(own_packages(root)), *paths]}
        environments = [os.environ | {"COMFYUI_PATH": str(x), "PYTHONPATH": os.pathsep.join(hosts[x])} for x in hosts]
        command = [sys.executable, Path(__file__).with_name("sharing_a_store.py")]
        runs = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE) for each in environments]
        return [json.loads(run.communicate()[0].splitlines()[-1]) for run in runs]

    assert at_once() == [{"builds": 1, "on_plans": True}] * 2
    (engine,) = own_store.engines()
    assert len({str(trace.source) for trace in engine.traces if trace.graph}) == 2
    assert all("comfy.ldm.wan.model" in trace.source for trace in engine.traces), "a refusal is one release's own"
    assert at_once() == [{"builds": 0, "on_plans": True}] * 2 and own_store.engines() == [engine]
