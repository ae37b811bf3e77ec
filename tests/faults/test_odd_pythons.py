"""Consoles and shells of Windows, imitated where tests/windows cannot have them."""

import os
import subprocess
import sys

import pytest

from trt_builder.core import packages
from trt_builder.store import Store


def test_a_console_that_lacks_the_letters_of_a_path(tmp_path):
    command = [sys.executable, "-m", "trt_builder", "list", "--store", tmp_path / "模型"]
    assert b"\\u6a21" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_quotes_that_set_keeps_are_no_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_BUILDER_HOME", f'"{tmp_path / "my engines"}" ')
    assert Store.default().home == tmp_path / "my engines"


@pytest.mark.parametrize(
    ("python", "typed"),
    [(r"C:\py\python.exe", r"C:\py\python.exe"), (r"C:\a b\c&d\python.exe", r'C:\"a b"\"c&d"\python.exe')],
)
def test_a_remedy_never_starts_with_a_quote_which_powershell_would_take_for_text(monkeypatch, python, typed):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", python)
        command = packages.install_command("onnx")
    assert command == f"{typed} -m pip install onnx"


def test_naming_a_command_leaves_setuptools_whole_which_inductor_needs():
    code = "from trt_builder.core.packages import install_command; print(install_command('onnx')); import setuptools"
    assert "-m pip install onnx" in subprocess.check_output([sys.executable, "-W", "error", "-c", code], text=True)
