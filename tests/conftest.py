"""The tests run on TensorRT in float16 where there is a GPU, and else on ONNX Runtime in float32."""

import gc
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from trt_builder.hosts.comfyui import headless

gc.set_threshold(100_000, 20, 100)  # As in a build process: tracing makes millions of objects that stay.

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Else the two spin against each other on a small machine.

os.environ["TRT_BUILDER_TRUST_HOPPER"] = "1"  # Else no test would run TensorRT on such a card.

if not headless.has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Our kernels then run on the CPU.

# ComfyUI picks PyTorch's allocator, so it starts before anything imports torch.
COMFYUI = headless.find_comfyui()
if COMFYUI:
    headless.start(COMFYUI, not headless.has_gpu(), os.environ.get("TEST_DYNAMIC_VRAM") != "0")

SHARE_NO_ENGINES = {"test_browser", "test_screens", "test_cli", "test_export", "test_server", "test_tensorrt"}
SHARE_NO_ENGINES |= {"test_tuner", "test_call_outs", "test_families", "test_family_plans", "test_earlier_engines"}
SHARE_NO_ENGINES |= {"test_switch_on_a_server", "test_comfyuis_templates", "test_build_ahead", "test_deployment"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` hands groups to two processes. Tests that share engines stay together.

    Groups with few tests start last, so a long test in a group of its own would leave one process idle.
    """
    for item in (item for item in items if item.get_closest_marker("thorough") and "TEST_THOROUGH" not in os.environ):
        item.add_marker(pytest.mark.skip("`make test-thorough` runs these."))
    for item in (item for item in items if item.path.stem != "test_zoo"):
        folder = "unit" if item.path.stem == "test_other_comfyuis" else item.path.parent.name  # Many, and short.
        group = folder if folder in ("comfyui", "faults", "webui", "unit") else "diffusers"
        item.add_marker(pytest.mark.xdist_group(item.path.stem if item.path.stem in SHARE_NO_ENGINES else group))


@pytest.fixture(scope="session")
def comfyui_root():
    if COMFYUI is None:
        pytest.skip("COMFYUI IS ABSENT, so its tests did not run. Set COMFYUI_PATH.")
    return COMFYUI


@pytest.fixture(scope="session")
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    return found or pytest.skip("CHROMIUM IS ABSENT, so the pages were not tested.")


@pytest.fixture(scope="session", autouse=True)
def forked_builds():
    """Subprocesses and the tests of the build process itself still start a new interpreter for each build."""
    import warm_builds

    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not headless.has_gpu():
            patch.setattr("trt_builder.service.process._start", warm_builds.start)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """One store for most tests, so that each graph is exported once. Nothing tunes unless a test asks."""
    from trt_builder.service import jobs
    from trt_builder.store import Store

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_BUILDER_HOME", str(tmp_path_factory.mktemp("store")))
        patch.setattr(jobs, "is_tunable", lambda spec: False)
        yield Store.default()


@pytest.fixture(scope="session", autouse=True)
def builds_without_a_card():
    """Within this process, `trt-builder build` takes whichever device there is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trt_builder.cli.arguments.require_a_card", lambda is_there: None)
        yield


@pytest.fixture(autouse=True)
def builds_stay_in_their_test():
    """The images that order a static engine are counted for the whole process, and its build ends at any time."""
    from machine import finish_builds

    from trt_builder.runtime import selection

    selection._images_on_ranged_plans.clear()
    yield
    finish_builds()


@pytest.fixture
def own_store(tmp_path, monkeypatch):
    """An empty store, in a folder with an awkward name."""
    from trt_builder.service.jobs import JOBS
    from trt_builder.store import Store

    monkeypatch.setenv("TRT_BUILDER_HOME", str(tmp_path / "engines $HOME; ü [1]"))
    store = Store.default()
    yield store
    JOBS.cancel_all(store)


@pytest.fixture
def fp8(monkeypatch):
    pytest.importorskip("triton", reason="TRITON IS ABSENT, so FP8 was not tested.")
    if "TRITON_INTERPRET" in os.environ:
        folder = Path(__file__).with_name("exact_fp8")
        runpy.run_path(str(folder / "sitecustomize.py"))
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def inductor_writes_triton(monkeypatch):
    """Inductor writes its kernels as for a card. Without one, Triton's interpreter runs them."""
    from types import SimpleNamespace

    from machine import ON_GPU
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from trt_builder.backends import inductor

    triton = pytest.importorskip("triton", reason="TRITON IS ABSENT, so Inductor's kernels were not tested.")
    if not ON_GPU:
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(CachingAutotuner, "precompile", lambda *_, **__: None)
        monkeypatch.setattr("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None)
        monkeypatch.setitem(inductor._SETTINGS, "triton.autotune_at_compile_time", False)
        monkeypatch.setattr(
            "torch._inductor.runtime.triton_helpers.libdevice.rsqrt", lambda x: triton.language.rsqrt(x)
        )
    with config.patch(cpu_backend="triton", compile_threads=1):
        yield
