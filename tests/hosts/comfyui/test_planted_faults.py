"""The check of a block catches a fault in any of its steps, also under a residual stream far larger than those add."""

import pytest
import torch
from machine import LATENT_TOLERANCE
from small_models import FLUX, WAN, assert_same
from workflow import loader, report

from trt_builder.core.reasons import Code
from trt_builder.graph.part import TracedPart
from trt_builder.models.accuracy import LIMIT, relative_error
from trt_builder.runtime import dispatch
from trt_builder.runtime.block import check as traced_check
from trt_builder.runtime.dispatch import Dispatch


def without_rotary_embedding(patch):
    compute = dispatch.Dispatch._compute

    def unrotated(self, choice, part, block, inputs):
        given = [torch.eye(2).to(x).expand_as(x) if x.ndim == 6 else x for x in inputs]
        return compute(self, choice, part, block, tuple(given))

    patch.setattr(dispatch.Dispatch, "_compute", unrotated)


def with_weights(*ends, change=torch.zeros_like):
    def plant(patch):
        weights = TracedPart.weights

        def changed(part, block):
            return {name: change(x) if name.endswith(ends) else x for name, x in weights(part, block).items()}

        patch.setattr(TracedPart, "weights", changed)

    return plant


def with_attention(change):
    def plant(patch):
        attend = Dispatch.attention
        patch.setattr(Dispatch, "attention", lambda *given, mask: attend(*given[:3], *change(*given[3:]), mask=mask))

    return plant


FAULTS = {
    "no rotary embedding": without_rotary_embedding,
    "no gain in a norm": with_weights("key_norm.weight", "norm_k.weight", change=torch.ones_like),
    "no modulation": with_weights("lin.weight", "modulation"),
    "no feed-forward": with_weights("mlp.2.weight", "linear2.weight", "ffn.2.weight"),
    "no attention": with_attention(lambda q, k, v: [q, k, 0 * v]),
    "attention at another scale": with_attention(lambda q, k, v: [2 * q, k, v]),
}


@pytest.fixture(params=[FLUX, WAN], ids=["Flux", "Wan"])
def deep_in_a_model(request):
    """Trained models' residual streams grow to many times what one block adds."""
    small = request.param
    small.build(model := small.load())
    for name, weight in model.model.diffusion_model.named_parameters():
        if name.startswith(("img_in", "txt_in", "patch_embedding")):
            weight.mul_(30)
    return small, model


def test_a_sound_block_passes(deep_in_a_model):
    small, model = deep_in_a_model
    assert_same(small.sample, loader(model), model)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_in_every_kind_of_block(deep_in_a_model, fault, monkeypatch):
    (small, model), errors = deep_in_a_model, []
    require = traced_check.BlockCheck.require

    def noting(check, outputs, results, *rest):
        errors.append(relative_error(outputs[0], results[0]))
        return require(check, outputs, results, *rest)

    monkeypatch.setattr(traced_check.BlockCheck, "require", noting)
    FAULTS[fault](monkeypatch)
    fast = loader(model, "use PyTorch")
    assert relative_error(small.sample(fast), small.sample(model)) < LATENT_TOLERANCE
    assert errors and not report(fast).engines and {Code.BLOCKS_SET_ASIDE, Code.INACCURATE} <= report(fast).codes
    if fault == "no rotary embedding":
        assert 0 < max(errors) < LIMIT  # Against the whole stream, it would have passed.
