"""Our 8-bit arithmetic in trained transformers, which have outliers. `make test-trained` downloads them."""

import functools
import os
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from machine import ON_GPU

from trt_builder.core.precisions import PRECISIONS
from trt_builder.kernels.int8_operators import group_for
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.formats.int8 import quantized

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_TRAINED"), reason="`make test-trained` runs these.")
PHOTOGRAPHS = ["cheetah.jpg", "lion.jpg", "tower.jpg"]


def in_int8(x, weight, group=None):
    group = group or group_for(x.shape[-1])
    (x, rows), (weight, columns) = quantized(x, group), quantized(weight, group)
    return F.linear(x.float(), weight.float()) * rows * columns.T


def in_fp8(x, weight, scales):
    def rounded(tensor, scale):
        return (tensor * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale

    return F.linear(*map(rounded, (x, weight), scales(x, weight)))


def ways():
    from trt_builder.kernels.toolkit import _WEIGHT_SCALE

    return {
        "INT8, ConvRot": in_int8,
        "INT8, not rotated": functools.partial(in_int8, group=1),
        "FP8, fixed scales": functools.partial(in_fp8, scales=lambda *_: (1.0, _WEIGHT_SCALE)),
        "FP8, measured scales": functools.partial(in_fp8, scales=lambda *both: [448 / x.abs().max() for x in both]),
    }


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@torch.inference_mode()
def test_errors_on_photographs(name, monkeypatch, capsys):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    images = [Image.open(files("gradio") / "media_assets" / "images" / each) for each in PHOTOGRAPHS]
    model, given = (
        AutoModel.from_pretrained(name),
        AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt"),
    )
    (blocks,) = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    layers, calls, peaks = [x for x in blocks.modules() if isinstance(x, torch.nn.Linear)], [], []
    hooks = [x.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True) for x in blocks]
    hooks += [x.register_forward_pre_hook(lambda _, args: peaks.append(args[0].abs().max())) for x in layers]
    truth, errors = model(**given).last_hidden_state, {}
    for hook in hooks:
        hook.remove()
    for way, product in ways().items():
        for layer in layers:
            monkeypatch.setattr(layer, "forward", lambda x, own=layer, f=product: f(x, own.weight) + own.bias)
        worst = max(relative_error(block(*args, **kwargs), result) for block, args, kwargs, result in calls)
        errors[way] = worst, relative_error(model(**given).last_hidden_state, truth)
    with capsys.disabled():
        print(f"\n{name}: inputs up to {max(peaks):.0f}, weights up to {max(x.weight.abs().max() for x in layers):.1f}")
        print(
            *(f"  {way}: worst block {block:.3f}, output {end:.3f}" for way, (block, end) in errors.items()), sep="\n"
        )
    assert errors["INT8, ConvRot"][1] < min(errors["INT8, not rotated"][1], errors["FP8, fixed scales"][1])
    assert errors["FP8, fixed scales"][0] < min(1.25 * errors["FP8, measured scales"][0], PRECISIONS["fp8"].block_limit)


def attended_by_dinov2(photograph, monkeypatch):
    """The queries, keys and values of each layer, as (1, tokens, heads, 64), at 1036 pixels a side."""
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    name, side, found, attend = "facebook/dinov2-small", 1036, [], F.scaled_dot_product_attention
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    given = AutoImageProcessor.from_pretrained(name)(Image.open(photograph), **sizes, return_tensors="pt")
    with monkeypatch.context() as patch:
        patch.setattr(F, attend.__name__, lambda *args, **kwargs: found.append(args[:3]) or attend(*args, **kwargs))
        AutoModel.from_pretrained(name, dtype=torch.float32).cuda()(**given.to("cuda"))
    return [[x.transpose(1, 2).bfloat16().contiguous() for x in layer] for layer in found]


@pytest.mark.skipif(not ON_GPU, reason="comfy-kitchen's kernels, which set the limit, need a GPU.")
@pytest.mark.parametrize("heads", ["as trained", "padded to 128", "joined in pairs"])
@torch.inference_mode()
def test_lossy_attentions_on_photographs(heads, monkeypatch, capsys):
    """The limit holds for a photograph's layers together. One layer's error turns on how a few keys are rounded."""
    import comfy_kitchen

    from trt_builder.backends.attention.lossy import HOSTS, TACTICS, USUAL_SPARSITIES
    from trt_builder.kernels.attention.operands import Operand, Operands
    from trt_builder.runtime.guards.attention import TIMES_THE_HOST
    from trt_builder.weights.formats import Kitchen

    monkeypatch.setattr(Kitchen, "code", comfy_kitchen)
    cases = [(x, None) for x in TACTICS if x.method == "int8"]
    cases += [(x, each) for each in USUAL_SPARSITIES for x in TACTICS if x.method == "sparse" and heads != "as trained"]
    errors = {(tactic.name, sparsity): [] for tactic, sparsity in cases}
    for name in ("retina.jpg", "hubble_deep_field.jpg"):
        for q, k, v in attended_by_dinov2(files("skimage") / "data" / name, monkeypatch):
            if heads == "padded to 128":
                q, k, v = (F.pad(x, (0, 64)) for x in (q * 2**0.5, k, v))
            elif heads == "joined in pairs":
                q, k, v = (x.reshape(1, -1, 3, 128) for x in (q, k, v))
            exact = F.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
            for tactic, sparsity in cases:
                result = tactic.attend_to(Operands(Operand(q), Operand(k), v), sparsity)
                errors[tactic.name, sparsity].append(relative_error(result, exact))
    for tactic, sparsity in cases:
        ours, hosts = (torch.tensor(errors[x, sparsity]).view(2, -1) for x in (tactic.name, HOSTS[tactic.method]))
        by_photograph, by_layer = (ours.norm(dim=1) / hosts.norm(dim=1)).max(), (ours / hosts).max()
        with capsys.disabled():
            print(
                f"\n{heads}, {tactic.name}, {sparsity}: {ours.mean():.4f}, {by_photograph:.2f}, {by_layer:.2f}", end=""
            )
        assert by_photograph <= TIMES_THE_HOST
