import copy

import pytest
import safetensors.torch
import torch
from machine import DEVICE

from trt_builder.core.host import Host
from trt_builder.runtime.guards.watch import Watch
from trt_builder.weights.layout import Layout
from trt_builder.weights.resident import ResidentWeights


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_weights_keep_their_values_for_everyone_who_holds_them(shared, inference):
    with torch.inference_mode(inference):
        conv = torch.nn.Conv2d(8, 16, 3, device=DEVICE)
    values, address, layout = conv.weight.detach().clone(), conv.weight.data_ptr(), Layout()
    held = conv.state_dict() if shared else {"weight": conv.weight}
    with torch.inference_mode():
        layout.arrange([conv])
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(conv.weight, values) and torch.equal(held["weight"], values)
    assert (conv.weight.data_ptr() == address) != shared
    held = conv.state_dict()
    layout.restore()
    assert conv.weight.is_contiguous() and torch.equal(conv.weight, values) and torch.equal(held["weight"], values)


def test_a_state_dict_can_be_saved_and_written_into_and_costs_no_graph():
    conv, lender = torch.nn.Conv2d(8, 16, 3, device=DEVICE), ResidentWeights(Host("torch"), DEVICE)
    file, values = safetensors.torch.save(conv.state_dict()), conv.weight.detach().clone()
    lender.lease([conv])
    watch = Watch([conv], lender)
    assert safetensors.torch.save(copy.deepcopy(conv).state_dict()) == file
    assert safetensors.torch.save(conv.state_dict()) == file
    conv.state_dict()["weight"].neg_()
    assert not watch.changed() and conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(conv.weight, -values)
    lender.restore()
    assert not conv._state_dict_hooks


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[0], "weight", torch.nn.Parameter(net[0].weight.clone())),
        lambda net: setattr(net[0], "bias", None),
        lambda net: Layout().arrange([net[0]]),
        lambda net: net.half(),
        lambda net: setattr(net[0], "padding_mode", "circular"),
        lambda net: setattr(net[1], "forward", torch.neg),
        lambda net: setattr(net[1], "__class__", torch.nn.ReLU),
        lambda net: net[1].register_forward_pre_hook(print),
        lambda net: net.append(torch.nn.SiLU()),
        lambda net: net[0].weight_function.append(torch.neg),
        lambda net: setattr(net[0], "table", torch.ones(3)),
        lambda net: setattr(net[0], "scale", torch.ones(3)),
        lambda net: setattr(net[1], "statistics", torch.ones(3)),
        lambda net: net[1].register_buffer("another", torch.ones(3)),
    ],
)
def test_every_change_to_a_network_is_noticed(change):
    net = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.SiLU())
    net[0].weight_function, net[0].table = [], torch.zeros(3)
    net[0].register_buffer("scale", torch.zeros(3))
    net[1].register_buffer("statistics", torch.zeros(3))
    watch = Watch(list(net.modules()), ResidentWeights(Host("torch"), torch.device("cpu")))
    net(torch.zeros(1, 4, 3, 3))
    assert not watch.changed()
    change(net)
    assert watch.changed()
