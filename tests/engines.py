"""Engines for tests of the store: made-up ones, and real ones of the doctor's small network."""

import torch
from machine import CALL_TOLERANCE, DEVICE, DTYPE

from trt_builder import Profile
from trt_builder.compiler.factory import factory_for
from trt_builder.core.host import Architecture, Host
from trt_builder.core.profiles import CallShape
from trt_builder.core.records import dtype_name
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.factory import accelerator_for, bind_network
from trt_builder.runtime.selection import EngineSelector, Preferences
from trt_builder.runtime.unet.call import UNetCall
from trt_builder.service.orders import Target
from trt_builder.store import Manifest, Spec
from trt_builder.store.manifest import Choice, Environment, PlanRecord
from trt_builder.weights.seeded import seed_weights, seeded_tensor

PROBE = Architecture("probe", "probe", "probe", dtype_name(DTYPE), {})
HOST = Host("torch")


class AloneOnTheCard:
    """In place of the build process's line to a host, which is never busy."""

    def in_a_turn(self, work, tidy):
        return work()

    progress = require_the_turn = end_turns = lambda *_: None


def add_engine(store, side, *contents, automatic=False, label="SD 1"):
    profile, shapes = Profile.of(side, side), ((2, 8, 8, 320),)
    architecture = Architecture("comfyui", "ldm-unet", label, "float16", {"model_channels": 320})
    spec = Spec(architecture, profile, profile.usual_call, Environment("tensorrt", "tensorrt_rtx 1", "card", "linux"))
    with store.staging() as staging:
        files = [staging.add(content, ".plan") for content in contents]
        plans = [PlanRecord(file.sha256[:24], file) for file in files]
        choices = [Choice("kind", "block", "residual", shapes, shapes, shapes, 1, "tensorrt", plan) for plan in plans]
        engine = Manifest(spec, tuple(choices), (), 0.001, 1.0)
        store.publish(engine, staging, automatic)
    return engine


def manifest_path(store, engine):
    return store.home / "engines" / engine.name / "manifest.json"


def contents_of(store):
    """Of each file that is neither a lock nor the index."""
    paths = (path for path in store.home.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(store.home): path.read_bytes() for path in paths if not path.name.startswith("index-")}


def probe(store):
    return Target(PROBE, HOST, DEVICE, store)


@torch.no_grad()
def run_probe(store, side=32, when_no_engine_fits="use PyTorch", prepare=lambda accelerator: None):
    """The report of one call, whose result is right."""
    network = seed_weights(factory_for("probe", {}).network(PROBE), DEVICE)
    selector = EngineSelector(probe(store), Preferences(when_no_engine_fits=when_no_engine_fits))
    accelerator, x = (
        accelerator_for(bind_network(network, selector.target), selector),
        seeded_tensor((2, 8, side, side), DTYPE, DEVICE, 1),
    )
    prepare(accelerator)
    accelerator.next_image()
    expected = network(x)
    call = UNetCall.of(lambda given: network(given["latent"]), {"latent": x}, shape=CallShape(2, side, side, 77))
    assert relative_error(accelerator.run(call), expected) < CALL_TOLERANCE
    return accelerator.report
