"""Subclasses of diffusers' models, and modules of the user's own."""

import dataclasses
import subprocess
import sys
import types

import diffusers
import pytest
import small_pipelines
import torch
import torch.nn.functional as F
from machine import CALL_TOLERANCE, DEVICE, DTYPE, LATENT_TOLERANCE, VISIBLE, assert_ran_on_plans
from small_transformers import flux, render
from torch import nn

from trt_builder import accelerate, report
from trt_builder.core.errors import UnsupportedModel
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seed_weights

STRENGTH = {"attention": 1.0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.options = types.SimpleNamespace(gain=1.0)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(mixed) * STRENGTH["attention"] * self.options.gain


class Network(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embedding, self.transformer = nn.Embedding(9, 32), nn.Sequential(block(), block(), block())

    def forward(self, tokens):
        return self.transformer(self.embedding(tokens))


def both(make=Network, *args):
    ours, plain = (seed_weights(make(*args).to(DTYPE), DEVICE).eval() for _ in range(2))
    return accelerate(ours), plain


@torch.no_grad()
def same(ours, plain, length=7):
    tokens = torch.arange(length, device=DEVICE)[None] % 9
    actual = ours(tokens)
    assert relative_error(actual, plain(tokens)) < CALL_TOLERANCE
    return actual


def test_a_module_runs_on_plans_from_its_second_call_at_any_length(shared_store):
    ours, plain = both()
    same(ours, plain)
    assert Code.OWN_CODE_WATCHED in report(ours).codes
    for length in (7, 20):
        same(ours, plain, length)
        assert_ran_on_plans(ran := report(ours))
        assert ran.plan_runs >= 6 and not (ran.left_out or ran.eager_work), str(ran)
    assert shared_store.open(*ran.engines).spec.architecture.config.keys() == {"code", "kinds", "storage"}


@pytest.mark.parametrize("changed", ["a global", "an object"])
def test_a_value_that_its_blocks_read_is_never_stale(changed, monkeypatch):
    ours, plain = both()
    before = [same(ours, plain) for _ in range(2)][-1]
    assert_ran_on_plans(report(ours))
    if changed == "a global":
        monkeypatch.setitem(STRENGTH, "attention", -2.0)
    else:
        ours.transformer[2].options.gain = plain.transformer[2].options.gain = -2.0
    assert relative_error(same(ours, plain), before) > VISIBLE and Code.OWN_STATE_CHANGED in report(ours).codes
    accelerate(ours)
    for _ in range(2):
        same(ours, plain)
    assert_ran_on_plans(report(ours))


def test_blocks_that_count_their_calls_stay_in_pytorch():
    class Counting(Block):
        def forward(self, x):
            self.options.gain += 1
            return super().forward(x)

    ours, plain = both(Network, Counting)
    for _ in range(3):
        same(ours, plain)
    assert Code.OWN_STATE_CHANGED in report(ours).codes


@dataclasses.dataclass
class Gate:
    value: torch.Tensor


class Gated(Block):
    def forward(self, x, gate):
        return super().forward(x) * gate.value


class WithGates(Network):
    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.transformer:
            x = block(x, Gate(x.sigmoid()))
        return x


def test_an_argument_of_the_scripts_own_class_spoils_no_engine(shared_store):
    ours, plain = both(WithGates, Gated)
    for _ in range(3):
        same(ours, plain)
    assert Code.CANNOT_BUILD in report(ours).codes and not shared_store.summaries()[1], str(report(ours))


def test_a_module_without_repeated_blocks_is_refused():
    with pytest.raises(UnsupportedModel):
        accelerate(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))


SCRIPT = """
import torch, trt_builder

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def forward(self, x):
        return x + {factor} * self.layer(x).tanh()

network, x = torch.nn.Sequential(Block(), Block()).eval().requires_grad_(False), torch.randn(2, 5, 16)
with torch.no_grad():
    expected = network(x)
    trt_builder.accelerate(network)(x)
    assert torch.allclose(network(x), expected, atol=1e-5)
print(*trt_builder.report(network).engines)
"""


@pytest.mark.thorough
def test_a_script_finds_its_engine_again_until_its_blocks_are_edited(own_store):
    def engine(factor):
        return subprocess.check_output([sys.executable, "-c", SCRIPT.format(factor=factor)], text=True).strip()

    first, again, edited = map(engine, (1.0, 1.0, 1.001))
    assert first == again != edited and sorted(own_store.names()) == sorted([first, edited])


def as_subclass(network, **members):
    network.__class__ = type(f"My{type(network).__name__}", (type(network),), members | {"__module__": __name__})


def test_a_subclass_of_a_transformer():
    def forward(self, *args, **kwargs):
        return (-diffusers.FluxTransformer2DModel.forward(self, *args, **kwargs)[0],)

    ours, plain = flux(), flux()
    for each in (ours, plain):
        as_subclass(each.transformer, forward=forward)
    actual = render(accelerate(ours))
    assert_ran_on_plans(report(ours))
    assert relative_error(actual, render(plain)) < LATENT_TOLERANCE < relative_error(actual, render(flux()))
    assert not report(ours).notes


def test_subclasses_of_a_unet_and_of_a_vae():
    def forward(self, sample, *args, **kwargs):
        self.calls = getattr(self, "calls", 0) + 1
        return diffusers.UNet2DConditionModel.forward(self, sample / self.calls, *args, **kwargs)

    ours, plain = small_pipelines.sd(), small_pipelines.sd()
    for each in (ours, plain):
        as_subclass(each.unet, forward=forward), as_subclass(each.vae)
    actual = small_pipelines.render(small_pipelines.fast(ours))
    assert relative_error(actual, small_pipelines.render(plain)) < LATENT_TOLERANCE and ours.unet.calls == 3
    assert_ran_on_plans(report(ours))
    assert_ran_on_plans(*report(ours).vae)
