"""The text encoders' layers are replayed, and follow all that is done to them."""

import copy

import pytest
import torch
from machine import DEVICE, DTYPE, ON_GPU
from small_pipelines import fast, render, sd, sdxl

from trt_builder import report
from trt_builder.hosts.diffusers.text_encoders import TextEncoder
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seeded_tensor


def embeddings(pipeline, **changes):
    kept = []

    def keep(pipeline, step, timestep, tensors):
        kept.append(tensors["prompt_embeds"])
        return {}

    watching = {"callback_on_step_end": keep, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    render(pipeline, num_inference_steps=1, output_type="latent", **watching, **changes)
    return kept[0]


def assert_same(ours, plain, replays, **changes):
    actual = embeddings(ours, **changes)
    assert torch.equal(actual, embeddings(plain, **changes)) and report(ours).text_encoder_replays == replays
    return actual


def first_layer(pipeline):
    return next(layer for layer in pipeline.text_encoder.modules() if type(layer).__name__ == "CLIPEncoderLayer")


def test_prompts_batches_and_clip_skip():
    ours, plain = fast(sdxl()), sdxl()
    for changes in ({}, {"prompt": "a dog"}, {"clip_skip": 1}):
        assert_same(ours, plain, 8, negative_prompt="blur", **changes)
    assert_same(ours, plain, 8, prompt=["a cat", "a dog"], negative_prompt=["", "blur"])


def rewritten(pipeline):
    first_layer(pipeline).mlp.fc1.weight.data.neg_()


def replaced(pipeline):
    layer = first_layer(pipeline).mlp.fc1
    layer.weight = torch.nn.Parameter(-layer.weight.data)


def hooked(pipeline):
    first_layer(pipeline).mlp.register_forward_hook(lambda layer, x, y: -y)


def inverted(pipeline):
    vector = seeded_tensor((64,), DTYPE, DEVICE)
    pipeline.load_textual_inversion({"<thing>": vector})


def with_lora(pipeline):
    name = next(name for name, layer in pipeline.text_encoder.named_modules() if layer is first_layer(pipeline))
    key, cpu = f"text_encoder.{name}.self_attn.v_proj", torch.device("cpu")
    shapes = {"lora_A": (4, 64), "lora_B": (64, 4)}
    pipeline.load_lora_weights(
        {f"{key}.{n}.weight": seeded_tensor(s, torch.float32, cpu) / 4 for n, s in shapes.items()}
    )


def with_fused_lora(pipeline):
    with_lora(pipeline)
    pipeline.fuse_lora()


@pytest.mark.parametrize(
    ("change", "replays"),
    [(rewritten, 4), (replaced, 4), (inverted, 4), (with_fused_lora, 4), (with_lora, 2), (hooked, 2)],
)
def test_a_change_between_two_images(change, replays):
    ours, plain = fast(sd()), sd()
    before = assert_same(ours, plain, 4, prompt="a <thing>")
    change(ours), change(plain)
    assert relative_error(assert_same(ours, plain, replays, prompt="a <thing>"), before) > 0.01


def test_a_copy_has_its_own_weights_and_a_move_frees_the_graphs():
    ours, plain = fast(sd()), sd()
    assert_same(ours, plain, 4)
    encoder, ours.text_encoder = ours.text_encoder, copy.deepcopy(ours.text_encoder)
    rewritten(ours), rewritten(plain)
    assert_same(ours, plain, 0)
    assert TextEncoder.of(encoder).memory_on == DEVICE
    assert TextEncoder.of(encoder.to("cpu" if ON_GPU else "meta")).memory_on is None
