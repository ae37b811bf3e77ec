"""Merging LoRAs into weights in 8 bits. Without a GPU, Triton's interpreter runs the kernel."""

import pytest
import torch
from machine import DEVICE

from trt_builder.models.accuracy import relative_error
from trt_builder.weights import merging
from trt_builder.weights.formats.int8 import rotated
from trt_builder.weights.merging import Lora
from trt_builder.weights.seeded import seeded_tensor

pytest.importorskip("triton", reason="TRITON IS ABSENT, so merging was not tested.")
INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
TOPS = {INT8: 127, E4M3: 448, E5M2: 57344}
ROWS, COLUMNS = 150, 320


def noise(*shape, seed):
    return seeded_tensor(shape, torch.float32, DEVICE, seed)


def stored(dtype, scales):
    wide = noise(ROWS, COLUMNS, seed=1) * noise(ROWS, 1, seed=2).exp()
    if not scales:
        return {"weight": wide.to(dtype)}
    scale = (wide.abs().amax(1, keepdim=True) if scales == "rows" else wide.abs().max()) / TOPS[dtype]
    return {"weight": ((wide / scale).round() if dtype == INT8 else wide / scale).to(dtype), "weight_scale": scale}


def widened(own):
    return own["weight"].float() * own.get("weight_scale", 1)


def lora(rank, factor, rows=ROWS, first=0):
    return Lora(noise(rows, rank, seed=rank).half(), (noise(rank, COLUMNS, seed=9) / rank**0.5).half(), factor, first)


def steps_at(values, own):
    """The distance between the two values of the format that lie around each."""
    scale, dtype = own.get("weight_scale", 1), own["weight"].dtype
    if dtype == INT8:
        return scale * torch.ones_like(values)
    form = torch.finfo(dtype)
    return scale * form.eps * (values / scale).abs().clamp_min(form.smallest_normal).log2().floor().exp2()


FORMS = [(INT8, "rows", 64), (INT8, "rows", 1), (INT8, "one", 1), (E4M3, "one", 1), (E4M3, None, 1), (E5M2, "one", 1)]


@pytest.mark.parametrize(("dtype", "scales", "group"), FORMS)
@pytest.mark.parametrize("loras", [[(40, 0.3)], [(4, -2.0), (8, 0.5, 50, 70)]], ids=["one", "two"])
def test_each_value_is_rounded_to_a_neighbour_without_bias(dtype, scales, group, loras):
    own, loras = stored(dtype, scales), [lora(*each) for each in loras]
    exact = widened(own)
    for up, down, factor, first in loras:
        exact[first : first + len(up)] += factor * rotated(up.float() @ down.float(), group)
    merging.merge(own, loras, group, torch.float16, 7)
    off = (widened(own) - exact) / (steps := steps_at(exact, own))
    assert ((widened(own) - exact).abs() < 1.03 * steps + 0.002).all()
    assert abs(off.mean()) < 0.01 and abs((off * exact.sign()).mean()) < 0.01 and off.square().mean() < 1.1 / 6
    assert not scales or own["weight"].float().abs().max() == TOPS[dtype]


@pytest.mark.parametrize(("dtype", "scales"), [(INT8, "rows"), (E4M3, "one")])
def test_a_lora_far_smaller_than_a_step_is_not_lost(dtype, scales):
    own, weak = stored(dtype, scales), lora(8, 0.004)
    before, change = widened(own), weak.factor * weak.up.float() @ weak.down.float()
    merging.merge(own, [weak], 1, torch.float16, 7)
    trust = change / steps_at(before, own).clamp_min(0.02)
    assert float(((widened(own) - before) * trust).sum() / (change * trust).sum()) == pytest.approx(1, abs=0.1)


def test_the_same_seed_gives_the_same_weight_and_a_row_of_zeros_stays():
    first, second, idle = stored(INT8, "rows"), stored(INT8, "rows"), lora(8, 1.0)
    idle.up[3] = 0
    for own in (first, second):
        own["weight"][3] = 0
        merging.merge(own, [idle], 1, torch.float16, 7)
    assert torch.equal(widened(first), widened(second)) and not widened(first)[3].any()


@pytest.mark.parametrize(("dtype", "scales"), [(INT8, "rows"), (E4M3, "one"), (E4M3, None)])
def test_a_lora_that_is_not_finite_is_not_hidden(dtype, scales):
    own, broken = stored(dtype, scales), lora(8, 1.0)
    broken.up[3, 0] = torch.nan
    merging.merge(own, [broken], 1, torch.float16, 7)
    assert widened(own)[3].isnan().all()


def test_a_weight_in_16_bits_is_rounded_once():
    own, loras = stored(torch.float16, None), [lora(4, 0.3), lora(8, 0.5, 50, 70)]
    exact = widened(own)
    for up, down, factor, first in loras:
        exact[first : first + len(up)] += factor * up.float() @ down.float()
    merging.merge(own, loras, 1, torch.float16, 7)
    assert relative_error(widened(own), exact) < 1.1 * relative_error(exact.half(), exact)
