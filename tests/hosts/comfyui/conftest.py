import importlib
import importlib.util
import sys

import pytest

from trt_builder.hosts.comfyui.headless import PACK


@pytest.fixture(scope="session", autouse=True)
def pack(comfyui_root):
    """The pack, loaded as ComfyUI loads it, but sharing its library, and so its jobs, with the tests."""
    for name in ("building", "any_network"):
        importlib.import_module(f"trt_builder.hosts.comfyui.adapters.{name}")
    sys.modules.update({f"pack.{name}": module for name, module in sys.modules.items() if "trt_builder" in name})
    spec = importlib.util.spec_from_file_location("pack", PACK / "__init__.py")
    module = sys.modules["pack"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def as_in_the_server():
    import torch

    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def checkpoint_file(tmp_path_factory):
    from workflow import write_small

    return write_small(tmp_path_factory.mktemp("checkpoints") / "small.safetensors")


@pytest.fixture(scope="module")
def vae():
    """Stable Diffusion's, at its full size."""
    import torch

    from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae

    with torch.inference_mode():
        return seeded_vae()


@pytest.fixture
def model(checkpoint_file):
    """A freshly loaded small SD 1.5, whose ranged engine is in the store."""
    from workflow import build, load_checkpoint

    model = load_checkpoint(checkpoint_file)
    build(model)
    return model


@pytest.fixture
def bound(monkeypatch):
    """The dtype of each weight that a plan is given, by its name."""
    from trt_builder.runtime.dispatch import Dispatch

    compute, found = Dispatch._compute, {}

    def noting(self, choice, part, block, inputs):
        found.update({name: weight.dtype for name, weight in part.weights(block).items() if choice and choice.plan})
        return compute(self, choice, part, block, inputs)

    monkeypatch.setattr(Dispatch, "_compute", noting)
    return found


@pytest.fixture(params=["classic_vram", "dynamic_vram"])
def either_vram(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def classic_vram(monkeypatch):
    """Models that are loaded meanwhile are not under dynamic VRAM, where a deep copy frees the host's buffers twice."""
    import comfy.model_patcher

    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)


@pytest.fixture
def dynamic_vram():
    """Models that are loaded meanwhile are under dynamic VRAM. Without a GPU, gives the card that stands in."""
    import comfy.model_management
    import paging
    from machine import ON_GPU

    if ON_GPU and not comfy.memory_management.aimdo_enabled:
        pytest.skip("Dynamic VRAM is off.")
    with pytest.MonkeyPatch.context() as patch:
        yield None if ON_GPU else paging.turn_on(patch)
        comfy.model_management.unload_all_models()


@pytest.fixture
def flux():
    from small_models import FLUX

    FLUX.build(model := FLUX.load(), max_width=96)
    return model
