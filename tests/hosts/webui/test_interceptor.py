"""WebUI's UNet class through its adapter. On a GPU that is in float16 under autocast, which no run on the CPU sees."""

import copy
import functools
import sys
from dataclasses import replace

import pytest
import torch
from machine import CALL_TOLERANCE, DEVICE, DTYPE, ON_GPU, VISIBLE, assert_ran_on_plans
from unets import noise

from trt_builder import Profile
from trt_builder.bench.other_hosts import sd15
from trt_builder.compiler.factory import factory_for
from trt_builder.core.records import dtype_name
from trt_builder.hosts.webui import adapter
from trt_builder.hosts.webui.installs import find_install
from trt_builder.hosts.webui.interceptor import ForwardInterceptor
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.selection import EngineSelector, Preferences
from trt_builder.service.orders import Target
from trt_builder.weights.seeded import seed_weights


@pytest.fixture
def networks(shared_store):
    """The host's own, ours, and a function that calls ours."""
    root = find_install("webui") or pytest.skip("WEBUI IS ABSENT, so its tests did not run. Set WEBUI_PATH.")
    architecture, settings = sd15("webui", root, dtype_name(DTYPE))
    architecture = replace(architecture, config=architecture.config | {"channel_mult": [1, 1], "num_res_blocks": 1})
    plain = seed_weights(factory_for("webui", settings).as_shipped(architecture), DEVICE)
    ours, host = copy.deepcopy(plain), replace(adapter.host(), settings=settings)
    Target(architecture, host, DEVICE, shared_store).build(Profile.of(72, 64)).wait()

    def on_engine():
        selector = EngineSelector(Target(architecture, host, DEVICE, shared_store), Preferences())
        interceptor = ForwardInterceptor.begin(ours, selector, functools.partial(adapter.plain_call, ours))
        assert interceptor.open()
        result = call(ours)
        interceptor.settle()
        assert_ran_on_plans(interceptor.accelerator.report)
        return result

    return plain, ours, on_engine


@torch.no_grad()
def call(network):
    with torch.autocast("cuda", enabled=ON_GPU):
        return network(noise(2, 4, 8, 9), noise(2).abs() * 300, context=noise(2, 77, 768))


def tile(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def hook(network):
    network.middle_block[0].register_forward_hook(lambda layer, inputs, output: output.float() * -2)


@pytest.mark.parametrize("patch", [tile, hook])
def test_blocks_in_pytorch_keep_their_autocast(networks, patch):
    plain, ours, on_engine = networks
    before = on_engine()
    assert relative_error(before, call(plain)) < CALL_TOLERANCE
    patch(plain), patch(ours)
    assert relative_error(on_engine(), call(plain)) < CALL_TOLERANCE
    assert relative_error(call(plain), before) > VISIBLE and "set aside" not in str(
        ForwardInterceptor.of(ours).accelerator.report
    )


def test_an_embedding_that_starts_on_the_cpu_does_not_cost_the_graph(networks, monkeypatch):
    plain, ours, on_engine = networks
    shipped = sys.modules["ldm.modules.diffusionmodules.util"].timestep_embedding
    monkeypatch.setattr(sys.modules[type(ours).__module__], "timestep_embedding", shipped)
    assert relative_error(on_engine(), call(plain)) < CALL_TOLERANCE
    assert ForwardInterceptor.of(ours).accelerator.report.replays == 1


def test_our_memory_leaves_the_card_with_the_network(networks):
    _, ours, on_engine = networks
    on_engine()
    ours.to(DEVICE)
    assert ForwardInterceptor.of(ours).accelerator.holds_memory
    torch.nn.Sequential(ours).to("cpu" if ON_GPU else "meta")
    assert not ForwardInterceptor.of(ours).accelerator.holds_memory
