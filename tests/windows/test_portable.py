"""A Python like that of ComfyUI's portable build, in a folder with an awkward name."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trt_builder.core import packages, triton_setup

ON_PATH = "import sys; sys.path.insert(0, sys.argv.pop(1))\n"
TRITON = """
from triton.runtime.build import compile_module_from_src
from trt_builder.core import triton_setup
source = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }'''
try:
    compiles = bool(compile_module_from_src(source, "launcher"))
except Exception:
    compiles = False
print(compiles, triton_setup.problem() or (None if compiles else triton_setup.remedy()))
"""
TENSORRT = """
import onnx, pathlib, torch
from trt_builder.backends import tactic, tensorrt
text = '<ir_version: 9, opset_import: ["": 20]> g (float16[n, 64] operand0, float16[64, 64] operand1)'
graph = onnx.parser.parse_model(text + ' => (float16[n, 64] result0) { result0 = MatMul(operand0, operand1) }')
ranges = tactic.InputRanges(((1, 64),), ((8, 64),), ((64, 64),))
print(len(tensorrt.build(graph.SerializeToString(), ranges, torch.device("cpu"), pathlib.Path())))
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def last_line(portable, code, *arguments):
    python, pack = portable
    return run(python, "-s", "-X", "utf8", "-c", ON_PATH + code, pack, *arguments).splitlines()[-1]


@pytest.fixture(scope="module")
def installed(portable):
    """PyPI's PyTorch for Windows has no CUDA, so install.py is shown the version file of one that has."""
    python, pack = portable
    (torch := python.parent / "torch").mkdir()
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("cuda = '13.0'\n")
    try:
        return [run(python, "-s", pack / "install.py") for _ in range(2)]
    finally:
        shutil.rmtree(torch)


def test_the_install_adds_tensorrt_and_the_triton_of_this_pytorch_once(installed):
    first, second = installed
    assert f"installing {triton_setup.requirement()}" in first and "installing tensorrt-rtx-cu13" in first
    assert "nothing to install" in second and "include and libs" in second


def test_triton_compiles_its_launchers_once_the_remedies_are_followed(portable, installed, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    said, folder = last_line(portable, TRITON), portable[0].parent
    assert said.startswith("False Triton needs two folders") and f"include and libs folders into {folder}," in said
    for name in ("include", "libs"):
        shutil.copytree(Path(sys.base_prefix, name), folder / name)
    assert last_line(portable, TRITON).startswith(f"False Its compiler cannot read some letters of {folder}.")
    shutil.copytree(folder, renamed := tmp_path / "Comfy UI (ü)", ignore=shutil.ignore_patterns("tensorrt*"))
    assert last_line((renamed / "python.exe", portable[1]), TRITON) == "True None"


def test_tensorrt_builds_a_plan(portable, installed):
    assert int(last_line(portable, TENSORRT)) > 1000


def test_a_printed_command_runs_in_cmd(portable, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(portable[0]))
    typed = packages.install_command("--no-index --dry-run numpy==2.*")
    assert not typed.startswith('"') and b"already satisfied: numpy" in subprocess.check_output(typed, shell=True)


def test_the_sampler_runs_through_the_nodes(portable, comfyui_root, monkeypatch):
    python, pack = portable
    monkeypatch.setenv("TRT_BUILDER_HOME", str(pack.parents[1] / "models" / "tensorrt"))
    script = Path(__file__).with_name("through_the_nodes.py")
    result = json.loads(run(python, "-s", script, pack, comfyui_root).splitlines()[-1])
    assert result["error"] < 1e-4 and result["plan_runs"] > 0 and not result["in_pytorch"]
    listed = run(python, "-s", pack / "trt_builder" / "__main__.py", "list")
    assert result["engine"] in listed
