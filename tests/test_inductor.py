import pytest
import torch
from machine import DEVICE

from trt_builder.backends import inductor


@pytest.mark.parametrize("limits", [(0.0, 65504, -65504), (), (1.0, 100.0, -200.0)])
def test_a_guard_against_overflow_holds_in_a_fused_kernel(limits):
    def part(x, weight):
        return (torch.nan_to_num(x + x * weight, *limits),)

    x = torch.tensor([36000, -36000, 3, float("nan"), 32752, float("inf")], dtype=torch.float16, device=DEVICE)
    operands = [x, torch.ones_like(x)]
    plan = inductor.LoadedPlan(inductor.compile_part(part, operands), None, DEVICE)
    (actual,) = plan.kernel(())(operands)
    assert actual.isfinite().all() and torch.equal(actual, *part(*operands))
