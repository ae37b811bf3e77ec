"""Inductor's plans around our INT8 kernels. Without a GPU, Triton's interpreter runs the kernels that it writes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from machine import DEVICE
from unets import noise

from trt_builder.backends import INDUCTOR_FP8, INDUCTOR_INT8, inductor, int8
from trt_builder.backends.registry import TACTICS
from trt_builder.compiler.passes import run_passes
from trt_builder.cuda.symbolic import SymbolicSizes
from trt_builder.kernels.int8_operators import int8_linear
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.formats import Fp8
from trt_builder.weights.formats.int8 import quantized, rotated

pytest.importorskip("triton", reason="TRITON IS ABSENT, so our kernels were not tested.")
products = pytest.importorskip("trt_builder.kernels.int8_products")


@pytest.fixture(autouse=True)
def launches(monkeypatch, inductor_writes_triton):
    """The names of Inductor's kernels as they run, and for each of our products its tile and last two operands."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    found, theirs, ours = [], CachingAutotuner.run, products._run

    def kernel(self, *args, **kwargs):
        found.append("kernel")
        return theirs(self, *args, **kwargs)

    def product(operands, out, tile):
        found.append((tile, *(each is not None for each in operands[-2:])))
        ours(operands, out, tile)

    monkeypatch.setattr(CachingAutotuner, "run", kernel)
    monkeypatch.setattr(products, "_run", product)
    return found


def compiled(part, operands):
    passes = functools.partial(run_passes, tactic=INDUCTOR_INT8)
    return TACTICS[INDUCTOR_INT8].compile(lambda *given: part(*given), operands, passes)


def layer(width, inner, group, seed=1):
    return quantized(noise(width, inner, seed=seed) * inner**-0.5, group)


def exact(x, weight, scales, bias, group):
    rounded, rows = quantized(x, group)
    return (rounded.double() @ weight.double().T * rows * scales.T + (0 if bias is None else bias)).to(x.dtype)


def feed_forward(x, modulation, first, its_scales, second, scales, linear=int8_linear):
    shift, scale, gate = modulation.chunk(3, -1)
    normed = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
    value, by = linear(normed, first, its_scales, None, 64).chunk(2, -1)
    return (x + gate * linear(F.silu(value) * F.gelu(by, approximate="tanh"), second, scales, None, 256),)


def test_a_feed_forward_layer_is_two_kernels_and_two_products_at_any_size(launches):
    symbols, weights = SymbolicSizes(), [*layer(1536, 320, 64), *layer(320, 768, 256)]
    shapes = [batch := symbols.size(2), symbols.size(20), 320], [batch, 1, 960]
    examples = [symbols.empty(shape, torch.float16, DEVICE) for shape in shapes]
    examples += [symbols.empty(each.shape, each.dtype, DEVICE) for each in weights]
    with symbols.compiling():
        plan = compiled(feed_forward, examples)
    kernel = inductor.LoadedPlan(plan, None, DEVICE).kernel(())
    for images, tokens in ((3, 7), (1, 5)):
        operands = [noise(images, tokens, 320).half(), noise(images, 1, 960, seed=2).half(), *weights]
        launches.clear()
        assert relative_error(*kernel(operands), *feed_forward(*operands, linear=exact)) < 0.01
    assert launches == ["kernel", (products.FEW_ROWS, False, False), "kernel", (products.FEW_ROWS, True, True)]
    operands[0][0, 2, 9] = torch.inf
    assert kernel(operands)[0].isfinite().any(-1).tolist() == [[True, True, False, True, True]]


@pytest.mark.parametrize(
    ("width", "group"), [(48, 16), (128, 1), pytest.param(4096 + 256, 256, marks=pytest.mark.thorough)]
)
def test_layers_that_read_one_tensor_share_its_rounding_and_run_with_the_fastest_tile(
    width, group, launches, monkeypatch
):
    def part(x, first, second, scales, bias, linear=int8_linear):
        return linear(x, first, scales, None, group), linear(x, second, scales, bias, group)

    tiles, (first, scales) = products._tiles_for(DEVICE, True), layer(32, width, group)
    operands = [noise(1, 33, width).half(), first, layer(32, width, group, 2)[0], scales, noise(32).half()]
    monkeypatch.setattr("trt_builder.cuda.inductor_tiles._LONGEST_IN_REGISTERS", 4096)
    monkeypatch.setattr(int8, "Timer", lambda turns, device: lambda: float(turns[0].args[-1] != tiles[-2]))
    plan = compiled(part, operands)
    cache = int8.fastest_tiles(lambda: int8.TiledPlan(plan, None, DEVICE).kernel(())(operands), DEVICE)
    launches.clear()
    actual = int8.TiledPlan(plan, cache, DEVICE).kernel(())(operands)
    assert max(map(relative_error, actual, part(*operands, linear=exact))) < 0.005
    assert launches == ["kernel", *[(tiles[-2], False, False)] * 2]


def test_a_prompt_and_an_image_each_get_their_own_tile(launches, monkeypatch):
    def run(*heights):
        for height in heights:
            x, rows = quantized(noise(height, 32), 1)
            products.product(x, rows, weight, scales, None, torch.float16)

    tiles, (weight, scales) = products._tiles_for(DEVICE, True), layer(32, 32, 1)
    monkeypatch.setattr(
        int8, "Timer", lambda turns, _: lambda: turns[0].args[-1] != tiles[1 + (len(turns[0].args[1]) > 99)]
    )
    monkeypatch.setattr(inductor.LoadedPlan, "__init__", lambda *_: None)
    for timed, expected in (((90, 1100), tiles[1:3]), ((1100,), [tiles[2]] * 2)):
        plan = int8.TiledPlan(b"", int8.fastest_tiles(functools.partial(run, *timed), DEVICE), DEVICE)
        launches.clear()
        with products.picking(plan._pick):
            run(70, 1200)
        assert [each[0] for each in launches] == expected


SUMS = {
    "plain": (lambda y, x, gate: y + x, (False, True)),
    "addcmul": (lambda y, x, gate: torch.addcmul(x, y, gate), (True, True)),
    "added to": (lambda y, x, gate: torch.addcmul(y, x, gate), (False, False)),
    "gate for each token": (lambda y, x, gate: x + x * y, (False, False)),
    "number": (lambda y, x, gate: x + 2 * y, (False, False)),
    "alpha": (lambda y, x, gate: torch.add(x, y, alpha=2), (False, False)),
    "wider": (lambda y, x, gate: x.float() + y, (False, False)),
    "read again": (lambda y, x, gate: (x + gate * y) * y, (False, False)),
}


def test_only_what_the_epilogue_computes_goes_into_it(launches):
    def part(x, gate, weight, scales, linear=int8_linear):
        return tuple(form(linear(x, weight, scales, gate[0, 0] + at, 4), x, gate) for at, (form, _) in forms)

    forms, operands = (
        list(enumerate(SUMS.values())),
        [noise(1, 3, 32).half(), noise(1, 1, 32).half(), *layer(32, 32, 4)],
    )
    plan = compiled(part, operands)
    launches.clear()
    actual = inductor.LoadedPlan(plan, None, DEVICE).kernel(())(operands)
    assert max(map(relative_error, actual, part(*operands, linear=exact))) < 0.01
    assert sorted(each[1:] for each in launches if each != "kernel") == sorted(each for _, each in SUMS.values())


@pytest.mark.parametrize("with_triton", [False, True])
def test_our_own_layer_is_near_the_exact_product(with_triton, monkeypatch):
    monkeypatch.setattr("trt_builder.weights.formats.int8.triton_multiplies_int8", lambda device: with_triton)
    x, (weight, scales), bias = noise(2, 3, 128).half(), layer(48, 128, 64), noise(48).half()
    actual = torch.ops.trt_builder.int8_linear(x, weight, scales, bias, 1, True, 64)
    assert relative_error(actual, F.linear(rotated(x.float(), 64), weight * scales, bias.float())) < 0.01


def test_rows_that_are_modulated_by_their_place_are_rounded_in_the_same_kernel(launches):
    """As in MiniMax H3, whose prompt, sound and video lie in one tensor."""

    def part(x, weight, scales, linear=int8_linear):
        return (linear(x.slice_scatter(3 * x[2:5], 0, 2, 5), weight, scales, None, 256),)

    operands = [noise(7, 1024).half(), *layer(32, 1024, 256)]
    plan = compiled(part, operands)
    launches.clear()
    actual = inductor.LoadedPlan(plan, None, DEVICE).kernel(())(operands)
    assert relative_error(*actual, *part(*operands, linear=exact)) < 0.005 and launches.count("kernel") == 1


@pytest.mark.parametrize("swiglu", [False, True])
def test_a_feed_forward_layer_in_fp8_needs_no_kernel_between_or_after_its_products(swiglu, launches, fp8):
    def linear(x, weight, scale, rounds):
        return Fp8().linear(x, {"weight": weight, "weight_scale": scale, "input_scale": scale}, None, rounds, {})

    def part(x, gate, up, down, scale, rounds=True):
        h = linear(F.layer_norm(x, x.shape[-1:]), up, scale, rounds)
        h = F.silu((halves := h.chunk(2, -1))[0]) * halves[1] if swiglu else F.gelu(h, approximate="tanh")
        return (torch.addcmul(x, linear(h, down, scale, rounds), gate),)

    weights = [noise(*shape, seed=3).to(torch.float8_e4m3fn) for shape in ((128 << swiglu, 64), (64, 128))]
    operands = [noise(2, 260, 64).half(), noise(2, 1, 64, seed=2).half(), *weights, noise(1).float()[0] * 0 + 0.125]
    passes = functools.partial(run_passes, tactic=INDUCTOR_FP8)
    plan = TACTICS[INDUCTOR_FP8].compile(lambda *given: part(*given), operands, passes)
    for tile in products._tiles_for(DEVICE, True)[::4]:
        launches.clear()
        with products.picking(lambda shape, tiles, run, tile=tile: tile):
            (actual,) = inductor.LoadedPlan(plan, None, DEVICE).kernel(())(operands)
        assert 0.01 < relative_error(actual - operands[0], part(*operands, rounds=False)[0] - operands[0]) < 0.07
        assert launches[-2:] == [(tile, False, False), (tile, True, True)]
