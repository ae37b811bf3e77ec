"""Our INT8 kernels against plain arithmetic."""

import pytest
import torch
from machine import DEVICE, ON_GPU
from unets import noise

from trt_builder.models.accuracy import in_float32, relative_error
from trt_builder.models.unet.int8_layers import empty_like, rounded_layers
from trt_builder.models.unet.spatial_transformer import BEFORE_CROSS, BEFORE_SELF, FEED_FORWARD
from trt_builder.weights.formats.int8 import quantized, rotated
from trt_builder.weights.seeded import seed_weights

kernels = pytest.importorskip("trt_builder.kernels.int8", reason="TRITON IS ABSENT, so our kernels were not tested.")
products = pytest.importorskip("trt_builder.kernels.int8_products")
# Triton's interpreter has no bfloat16.
DTYPES = [torch.float16, torch.bfloat16][: 1 + ON_GPU]
RTX_TILES = [*products.USUAL, *products.USUAL_RESIDENT][: None if ON_GPU else 1]


@pytest.mark.parametrize("group", [4, 16, 64, 256])
def test_a_rotation_undoes_itself_and_spreads_an_outlier_evenly(group):
    turned = rotated(torch.eye(256), group)
    assert torch.equal(rotated(turned, group), torch.eye(256))
    assert set(turned.abs().unique().tolist()) - {0} == {group**-0.5}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "group"), [(40, 1), (20, 4), (48, 16), (320, 64), (768, 256), (8960, 256)])
def test_rows_are_rotated_and_rounded(width, group, dtype):
    x = noise(2, 3, width).to(dtype)
    x[0, 0], x[0, 1, -1] = 0, 300
    (rounded, scales), (expected, its_scales) = kernels.quantize(x, group), quantized(x, group)
    assert (rounded.int() - expected).abs().max() <= 1 and relative_error(scales, its_scales[..., 0]) < 0.005
    x[1, 0, 3], x[1, 1, -1] = torch.nan, torch.inf
    assert kernels.quantize(x, group)[1].isfinite().tolist() == [[True] * 3, [False, False, True]]


@pytest.mark.parametrize("tile", [*RTX_TILES, products.LARGE[0], *products.LARGE_RESIDENT[::2]])
@pytest.mark.parametrize(
    ("height", "width", "inner", "scales"), [(1, 96, 512, 96), (1100, 272, 144, 1), (33, 7, 128, 7)]
)
def test_the_product_is_exact_but_for_its_last_rounding(height, width, inner, scales, tile):
    (x, rows), (weight, columns) = (quantized(noise(n, inner, seed=n), 1) for n in (height, width))
    bias = noise(width).half() if scales > 1 else None
    expected = x.double() @ weight.double().T * rows * columns[:scales].T + (0 if bias is None else bias)
    with products.picking(lambda shape, tiles, run: tiles[0] if width % 16 else tile):
        actual = products.product(x[None], rows.T, weight, columns[:scales], bias, torch.float16)
    assert actual.device == DEVICE and relative_error(actual[0], expected) < 5e-4


@pytest.mark.parametrize(
    "tile", [products.USUAL[0], products.TWO_RESIDENT[1], products.USUAL[3]._replace(sums_apart=True)]
)
@pytest.mark.parametrize(("gates", "run"), [(0, 50), (1, 50), (2, 50), (2, 257)])
def test_the_epilogue_gates_the_product_and_adds_it(gates, run, tile):
    (x, rows), (weight, columns) = (quantized(noise(n, 128, seed=n), 1) for n in (2 * run, 272))
    gate, residual = noise(gates, 1, 272).half() if gates else None, 9 * noise(2, run, 272, seed=1).half()
    plain = (x.double() @ weight.double().T * rows * columns.T).view(2, run, -1)
    with products.picking(lambda shape, tiles, run: tile):
        actual = products.product(x.view(2, run, -1), rows, weight, columns, None, torch.float16, gate, residual)
    assert relative_error(actual, residual + plain * (gate if gates else 1)) < 1e-3


def test_a_unets_parts_on_our_kernels_match_those_in_pytorch():
    from diffusers.models.attention import BasicTransformerBlock

    from trt_builder.kernels.toolkit import Int8Toolkit

    holder = torch.nn.Sequential(BasicTransformerBlock(64, 2, 32, cross_attention_dim=32)).half()
    for path, layer in rounded_layers(holder).items():
        holder.set_submodule(path, empty_like(layer))
    block, inputs = seed_weights(holder, DEVICE)[0], [noise(2, 20, 64, seed=seed).half() for seed in (1, 2)]
    for part, given in ((BEFORE_SELF, inputs[:1]), (BEFORE_CROSS, inputs), (FEED_FORWARD, inputs)):
        truth = in_float32(part.function, block, *given)
        assert max(map(relative_error, part.fused(Int8Toolkit(), block, *given), truth)) < 0.015


@pytest.mark.parametrize("tile", [products.USUAL[0], *products.TWO_RESIDENT, products.FEW_ROWS])
def test_the_epilogue_has_a_swiglu(tile):
    (x, rows), (weight, columns) = (quantized(noise(n, 128, seed=n) / 3, 1) for n in (150, 2 * 144))
    bias = noise(2 * 144).half()
    gate, values = (x.double() @ weight.double().T * rows * columns.T + bias).chunk(2, -1)
    with products.picking(lambda shape, tiles, run: tile):
        actual = products.product(x, rows, weight, columns, bias, torch.float16, activation="swiglu")
    assert relative_error(actual, torch.nn.functional.silu(gate) * values) < 1e-3


@pytest.mark.parametrize(("kilobytes", "sums", "expected"), [(228, False, 0), (228, True, 1), (100, False, None)])
def test_an_untuned_product_takes_the_tile_that_usually_wins(monkeypatch, kilobytes, sums, expected):
    monkeypatch.setattr(products, "shared_memory", lambda device: kilobytes << 10)
    first, *_ = products._tiles_for.__wrapped__(torch.device("cpu"), True, sums)
    assert first == (products.USUAL[0] if expected is None else products.TWO_RESIDENT[expected])
