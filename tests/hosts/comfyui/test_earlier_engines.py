"""Engines as the releases 9fa9e4e and aa6c09b stored them. A UNet's runs as it is, and the others are rebuilt."""

import shutil
import sys
from pathlib import Path

import pytest
from machine import LATENT_TOLERANCE, ON_GPU, finish_builds
from small_models import FLUX, QWEN, assert_same, noise
from workflow import CPU, load_checkpoint, loader, node, report, sample

from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui import running
from trt_builder.models.accuracy import relative_error
from trt_builder.service.listing import listing
from trt_builder.service.orders import rebuild
from trt_builder.service.verify import as_text, verify

pytestmark = [
    pytest.mark.skipif(ON_GPU or sys.platform != "linux", reason="They are for the CPU, on Linux."),
]
FORMATS = Path(__file__).parents[2] / "formats"
MODELS = {"1-flux": FLUX, "1-qwen-image": QWEN, "1-traced-qwen-image": QWEN}


@pytest.fixture(params=MODELS)
def stored(request, own_store):
    shutil.copytree(FORMATS / request.param, own_store.home, dirs_exist_ok=True)
    (name,) = own_store.names()
    assert needs_rebuild(own_store) == {name: True}
    return MODELS[request.param], own_store.open(name)


def needs_rebuild(store):
    return {row["name"]: row["needs_rebuild"] for row in listing(store)["engines"]}


def assert_rebuilt(store, old):
    assert needs_rebuild(store) == {old.name: False}
    assert store.open(old.name).spec.profile == old.spec.profile
    unused = old.files - store.open(old.name).files
    assert not any((store.home / "plans" / file.name).exists() for file in unused) and (unused or old.traces)


def test_a_workflow_that_names_one_keeps_running_while_it_is_rebuilt(stored, own_store):
    small, old = stored
    assert "needs a rebuild" in as_text(verify(own_store, CPU))
    model = small.load()
    fast = loader(model, "use PyTorch", engine=old.name)
    assert relative_error(small.sample(fast), small.sample(model)) < LATENT_TOLERANCE
    assert Code.ENGINE_OUTDATED in report(fast).codes
    finish_builds()
    assert_same(small.sample, fast, model)
    assert_rebuilt(own_store, old)


def test_a_workflow_that_stops_without_an_engine_waits_for_the_rebuild(stored, own_store):
    small, old = stored
    model = small.load()
    assert_same(small.sample, loader(model, engine=small.build(model)), model)
    assert_rebuilt(own_store, old)


def test_the_panels_rebuild(stored, own_store):
    small, old = stored
    rebuild(own_store, old.name, "comfyui", running.host(), CPU)
    finish_builds()
    model = small.load()
    assert_same(small.sample, loader(model), model)
    assert_rebuilt(own_store, old)


@pytest.mark.parametrize("folder", ["1-unet", "1-later-unet"])
def test_a_unets_engine_runs_as_it_is(folder, own_store, checkpoint_file):
    shutil.copytree(FORMATS / folder, own_store.home, dirs_exist_ok=True)
    (old,), model = own_store.engines(), load_checkpoint(checkpoint_file)
    assert verify(own_store, CPU)["ok"]
    assert_same(sample, loader(model, engine=old.name), model)
    assert own_store.engines() == [old]


def test_an_image_vaes_engine_with_hand_cut_parts_is_rebuilt_under_its_name(own_store):
    shutil.copytree(FORMATS / "1-image-vae", own_store.home, dirs_exist_ok=True)
    (old,), vae, latent = own_store.engines(), seeded_vae(), noise(1, 4, 4, 6)
    assert needs_rebuild(own_store) == {old.name: True}
    fast = node("TensorRTVAELoader").load(vae)[0]
    for expected in ({Code.ENGINE_OUTDATED, Code.BEING_BUILT}, set()):
        assert relative_error(fast.decode(latent), vae.decode(latent)) < LATENT_TOLERANCE
        found = fast.trt_builder_halves["decoder"].accelerator.report
        assert expected <= found.codes and bool(found.plan_runs) != bool(expected)
        finish_builds()
    assert_rebuilt(own_store, old)
