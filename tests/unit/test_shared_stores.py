"""Which cards an engine serves, and how workers on one store agree on an engine."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engines import HOST

from trt_builder import backends
from trt_builder.core.host import Architecture
from trt_builder.core.profiles import CallShape
from trt_builder.service.jobs import JOBS
from trt_builder.service.orders import Target
from trt_builder.store import Manifest, partial
from trt_builder.store.manifest import Environment, Example

ADA, OTHER_ADA, AMPERE = "NVIDIA GeForce RTX 4090 sm89", "NVIDIA L40S sm89", "NVIDIA GeForce RTX 3090 sm86"
UNET, TRANSFORMER = (Architecture("comfyui", family, "A", "float16", {}) for family in ("ldm-unet", "unknown"))


@pytest.mark.parametrize(
    ("backend", "library", "by_capability"),
    [
        ("torch", "torch", True),
        ("tensorrt", "tensorrt_rtx 1.6.1.120", True),
        ("onnxruntime", "onnxruntime", True),
        ("tensorrt", "tensorrt 10.8", False),
        ("onnxruntime", "onnxruntime 1.32 with tensorrt 10.8", False),
    ],
)
def test_an_engine_serves_the_cards_of_its_compute_capability(backend, library, by_capability):
    built = Environment(backend, library, ADA, "linux")
    assert built.suits(built) and built.suits(replace(built, device=OTHER_ADA)) == by_capability
    others = [replace(built, device=name) for name in (AMPERE, "cpu", "NVIDIA GeForce RTX 4090 sm890")]
    others += [replace(built, device=OTHER_ADA, **{name: "other"}) for name in ("library", "platform", "backend")]
    assert not any(built.suits(other) or other.suits(built) for other in others)


@pytest.fixture
def worker(own_store, monkeypatch):
    """Gives the request that a new worker orders on a card. Nothing is built."""
    ordered = []
    monkeypatch.setattr(JOBS, "build", lambda request, host: ordered.append(request) or SimpleNamespace(is_pending=0))

    def order(card, architecture, side=512, examples=()):
        monkeypatch.setattr(backends, "environment", lambda *_: Environment("torch", "torch", card, "linux"))
        target = Target(architecture, HOST, torch.device("cpu"), own_store)
        assert target.order(CallShape(2, side, side, 77), "auto", "default", examples) is None
        return ordered.pop()

    return order


def store_it(store, spec):
    with store.staging() as staging:
        store.publish(Manifest(spec, (), (), 0.0, 1.0), staging)


def test_workers_on_cards_of_one_kind_order_one_engine(worker, own_store):
    first = worker(ADA, UNET).spec
    assert worker(OTHER_ADA, UNET).spec == first
    assert len({first.name, worker(AMPERE, UNET).spec.name, worker(OTHER_ADA, UNET, 768).spec.name}) == 3
    store_it(own_store, first)
    assert worker(OTHER_ADA, UNET).spec == first
    target = Target(UNET, HOST, torch.device("cpu"), own_store)
    assert target.request(first.profile, call=first.call).spec == first
    assert backends.mismatch(first, target.device) is None
    worker(AMPERE, UNET)
    assert AMPERE in backends.mismatch(first, target.device)


def test_workers_whose_first_images_differ_order_one_engine_of_a_transformer(worker, own_store):
    one, other = (Example("kind", (), '["none"]', (size,)) for size in (1, 2))
    first, second = worker(ADA, TRANSFORMER, 512, [one]), worker(ADA, TRANSFORMER, 768, [other])
    assert second.spec == first.spec and second.examples == (one, other)
    store_it(own_store, first.spec)
    late = worker(OTHER_ADA, TRANSFORMER, 1024, [other])
    assert late.spec == first.spec and late.examples == (other,)


def test_a_damaged_order_counts_for_nothing_and_an_old_one_goes(worker, own_store):
    first = worker(ADA, UNET).spec
    (order,) = own_store.home.glob("partial/*/*")
    order.write_text(order.read_text().replace("4090", "4080"))
    assert worker(OTHER_ADA, UNET).spec.environment.device == OTHER_ADA != first.environment.device
    os.utime(order.parent, (long_ago := time.time() - partial.KEPT_SECONDS - 60, long_ago))
    own_store.tidy()
    assert len(partial.folders(own_store.home)) == 1 and not order.exists()
