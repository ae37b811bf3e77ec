import os
import re
import sys
import sysconfig
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from engines import HOST, PROBE
from machine import DEVICE

from trt_builder.core import triton_setup
from trt_builder.cuda import torch_api
from trt_builder.service import doctor
from trt_builder.service.orders import Target


@pytest.fixture
def anew(monkeypatch):
    for name in ("is_installed", "problem", "in_use"):
        monkeypatch.setattr(triton_setup, name, getattr(triton_setup, name).__wrapped__)


def test_the_release_that_is_asked_for_is_the_one_that_pytorch_brings():
    assert metadata.version("triton").startswith(triton_setup.requirement().partition("==")[2].rstrip("*"))


@pytest.mark.parametrize(
    ("lacking", "said"),
    [
        ("triton", "Run: .* pip install .*triton=="),
        ("headers", r"python3\.\d+-dev"),
        ("cc", "Install gcc"),
    ],
)
def test_what_is_missing_is_named_by_the_check_and_the_nodes(anew, monkeypatch, own_store, lacking, said):
    if lacking == "triton":
        monkeypatch.setitem(sys.modules, "triton", type(sys)("triton"))
    elif lacking == "headers":
        monkeypatch.setattr(sysconfig, "get_path", lambda name: "nowhere")
    else:
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
    finding, advice = doctor._triton(DEVICE), Target(PROBE, HOST, torch.device("cuda", 0), own_store).advice()
    assert not finding.ok and triton_setup.in_use() is None and advice in finding.text
    assert re.search(said, advice)


def test_a_triton_that_is_there_and_broken_fails_the_check(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("raise OSError('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finding = doctor._triton(DEVICE)
    assert not finding.ok and "DLL load failed" in finding.text and "--force-reinstall" in finding.text


@pytest.mark.parametrize(("version", "static"), [((2, 8), False), ((2, 9), False), ((2, 10), True)])
def test_inductors_static_launcher_is_off_where_it_overflows(monkeypatch, version, static):
    config = torch_api.inductor().config
    with config.patch(use_static_cuda_launcher=True):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            patch.setattr(torch_api, "VERSION", version)
            launcher = torch_api.sound_launcher()
        with launcher:
            assert config.use_static_cuda_launcher == static


@pytest.mark.parametrize(("is_there", "chosen"), [(True, None), (True, "/mine/ptxas"), (False, None)])
def test_triton_gets_the_assembler_that_inductor_would_give_it_later(tmp_path, monkeypatch, is_there, chosen):
    (ptxas := tmp_path / "bin" / "ptxas").parent.mkdir()
    if is_there:
        ptxas.touch(0o755)
    monkeypatch.setattr(os, "environ", {"TRITON_PTXAS_PATH": chosen} if chosen else {})
    monkeypatch.setattr(triton_setup, "find_spec", lambda name: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    triton_setup.use_pytorchs_assembler()
    assert os.environ.get("TRITON_PTXAS_PATH") == (chosen or (str(ptxas) if is_there else None))
