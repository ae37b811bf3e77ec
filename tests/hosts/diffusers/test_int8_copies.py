"""Precision `int8` in diffusers."""

import pytest
import torch
from machine import DEVICE, ON_GPU, assert_ran_on_plans
from small_pipelines import fast, lora, render, sd

import trt_builder
from trt_builder.hosts.diffusers import int8_copies
from trt_builder.models.accuracy import relative_error
from trt_builder.models.unet.int8_layers import rounded_layers
from trt_builder.runtime.dispatch import Dispatch

pytest.importorskip("triton", reason="TRITON IS ABSENT.")
LATENTS = {"output_type": "latent"}


def in_int8(pipeline):
    return fast(pipeline, precision="int8", vae=False)


def assert_near(ours, plain, far_from=None):
    actual, expected = render(ours, **LATENTS), render(plain, **LATENTS)
    assert_ran_on_plans(trt_builder.report(ours))
    assert 1e-4 < (error := relative_error(actual, expected)) < 0.1
    assert far_from is None or relative_error(actual, far_from) > 3 * error
    return actual


def test_plans_get_int8_and_the_originals_wait_in_ram_until_they_are_restored(monkeypatch):
    compute, dtypes, pipeline = Dispatch._compute, set(), sd()

    def noting(self, choice, part, block, inputs):
        dtypes.update(w.dtype for name, w in part.weights(block).items() if name == "ff.net.2.weight" and choice)
        return compute(self, choice, part, block, inputs)

    monkeypatch.setattr(Dispatch, "_compute", noting)
    before, attributes = render(pipeline, **LATENTS), set(vars(pipeline.unet))
    assert_near(in_int8(pipeline), sd())
    assert dtypes == {torch.int8} and trt_builder.report(pipeline).replays
    assert {layer.weight.device.type for layer in rounded_layers(pipeline.unet).values()} == {"cpu"}
    trt_builder.restore(pipeline)
    assert {weight.device for weight in pipeline.unet.parameters()} == {DEVICE}
    assert torch.equal(render(pipeline, **LATENTS), before) and set(vars(pipeline.unet)) == attributes


def test_loras_load_fuse_and_go_as_ever(monkeypatch):
    """Without a card, it notes where each weight would lie."""
    ram, places, move = int8_copies._RAM, {}, int8_copies._move

    def noting(weights, device):
        places.update(dict.fromkeys(weights := list(weights), device is ram))
        move(weights, device)

    monkeypatch.setattr(int8_copies, "_move", noting)
    ours, plain = in_int8(sd()), sd()
    without = assert_near(ours, plain)
    steps = (
        (lambda each: each.load_lora_weights(lora(sd(), 1), adapter_name="one"), False),
        (lambda each: each.fuse_lora(lora_scale=2.0), True),
        (lambda each: each.unfuse_lora(), False),
        (lambda each: each.fuse_lora(lora_scale=2.0), True),
    )
    for step, fused in steps:
        step(ours), step(plain)
        with_lora = assert_near(ours, plain, far_from=without)
        layer = ours.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_q
        assert places[layer.base_layer.weight] and places[layer.lora_A["one"].weight] == fused
    ours.disable_lora(), plain.disable_lora()
    assert_near(ours, plain, far_from=with_lora)


def test_changed_weights_and_a_hooked_layer_are_honoured():
    ours, plain = in_int8(sd()), sd()
    last = assert_near(ours, plain)
    for change in (lambda x: x.weight.data.mul_(-3), lambda x: x.register_forward_hook(lambda _, given, y: -y)):
        for pipeline in (ours, plain):
            for layer in list(rounded_layers(pipeline.unet).values())[7::16]:
                change(layer)
        last = assert_near(ours, plain, far_from=last)


@pytest.mark.skipif(not ON_GPU, reason="Offloading needs a GPU.")
def test_the_copies_leave_the_card_with_the_model():
    ours = in_int8(sd())
    ours.enable_model_cpu_offload()
    for _ in range(2):
        assert_near(ours, sd())
        assert not ours.unet._trt_builder._copies._copies


def test_weights_that_a_callback_changes_in_place_are_rounded_again():
    def change(pipeline, step, timestep, tensors):
        for layer in rounded_layers(pipeline.unet).values() if step == 0 else ():
            layer.weight.data.neg_()
        return tensors

    ours = in_int8(sd())
    actual, expected = (render(each, callback_on_step_end=change, **LATENTS) for each in (ours, sd()))
    assert_ran_on_plans(trt_builder.report(ours))
    assert relative_error(actual, expected) < relative_error(actual, render(sd(), **LATENTS)) / 3
