import importlib.util
import os
import subprocess
import sys
from importlib import metadata

import pytest

from trt_builder.backends import tensorrt_library
from trt_builder.core import triton_setup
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


def test_an_onnx_that_the_hosts_protobuf_is_too_old_for_does_not_count(install, monkeypatch, tmp_path):
    real = install.release
    monkeypatch.setattr(install, "OWN_PACKAGES", tmp_path / "absent")
    assert not install.missing_for_builds()
    monkeypatch.setattr(install, "release", lambda name: (4, 25) if name == "protobuf" else real(name))
    assert "onnx" in install.missing_for_builds()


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


@pytest.fixture
def on_windows(install, monkeypatch, tmp_path):
    """Runs install.py for a release of PyTorch, with a pip that finds no Triton. Gives its code and pip's packages."""

    def run(torch):
        def pip_install(packages, constraints):
            asked.extend(packages)
            if "triton" in packages[0]:
                raise subprocess.CalledProcessError(1, "pip")

        asked = []
        with monkeypatch.context() as patch:
            for module in (install, triton_setup):
                patch.setattr(module, "release", lambda name: torch)
            patch.setattr(triton_setup, "is_installed", lambda: False)
            patch.setattr(triton_setup, "problem", triton_setup.problem.__wrapped__)
            patch.setattr(install, "OWN_PACKAGES", tmp_path / ".packages" / "python")
            patch.setattr(install, "is_importable", lambda name: name in install.FOR_THE_HOST)
            patch.setattr(install, "missing_for_builds", list)
            patch.setattr(install, "pinned_versions", str)
            patch.setattr(install, "cuda_of", lambda folder: "13.0")
            patch.setattr(install, "pip_install", pip_install)
            patch.setattr(sys, "platform", "win32")
            return install.main(), asked

    return run


@pytest.mark.parametrize(("torch", "triton"), [((2, 16), ["triton-windows==3.9.*"]), ((3, 0), [])])
def test_on_windows_it_succeeds_where_no_triton_matches(on_windows, capsys, tmp_path, torch, triton):
    rest = ["tensorrt-rtx-cu13==1.6.1.120"]
    for packages in (rest + triton, rest):
        assert on_windows(torch) == (0, packages)
        said = capsys.readouterr().out.splitlines()[-1]
        assert "slower" in said and "Install PyTorch 2.14" in said
    for file in tmp_path.glob(".packages/*"):
        os.utime(file, (0, 0))
    assert on_windows(torch) == (0, rest + triton)


def test_on_windows_a_triton_that_exists_must_install(on_windows):
    for _ in range(2):
        assert on_windows((2, 14)) == (1, ["tensorrt-rtx-cu13==1.6.1.120", "triton-windows==3.8.*"])
