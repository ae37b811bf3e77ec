import importlib.util
import subprocess
import sys
from importlib import metadata

import pytest

from trt_builder.backends import tensorrt_library
from trt_builder.core.errors import BackendUnavailable
from trt_builder.hosts.comfyui.headless import PACK


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    spec = importlib.util.spec_from_file_location("install", PACK / "install.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("cuda", "package"),
    [("11.8", "tensorrt-cu11"), ("12.8", "tensorrt-rtx-cu12==1.6.1.120"), ("13.0", "tensorrt-rtx-cu13==1.6.1.120")],
)
def test_the_wheel_follows_pytorchs_cuda(install, monkeypatch, cuda, package):
    monkeypatch.setattr(install, "is_importable", lambda name: False)
    assert install.missing_package(cuda) == package


def test_tensorrt_rtx_goes_beside_another_packs_classic_one(install, monkeypatch):
    monkeypatch.setattr(install, "is_importable", lambda name: name == tensorrt_library.CLASSIC)
    assert install.missing_package("13.0") == "tensorrt-rtx-cu13==1.6.1.120" and not install.missing_package("11.8")


def test_the_hosts_packages_are_pinned(install):
    assert f"torch=={metadata.version('torch')}\n" in install.pinned_versions()


@pytest.mark.skipif(not tensorrt_library.installed(), reason="TENSORRT IS ABSENT. Run install.py.")
def test_a_second_run_does_nothing(tmp_path):
    assert "nothing to install" in subprocess.check_output(
        [sys.executable, PACK / "install.py"], cwd=tmp_path, text=True
    )


def test_without_tensorrt_the_error_names_the_command(monkeypatch):
    monkeypatch.setattr(tensorrt_library, "installed", lambda: None)
    with pytest.raises(BackendUnavailable, match=r"-m pip install tensorrt-rtx-cu1\d==1\.6\.1\.120"):
        tensorrt_library.library.__wrapped__()
