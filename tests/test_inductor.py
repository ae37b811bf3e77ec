import pytest
import torch
from machine import DEVICE

from trt_builder.backends import inductor
from trt_builder.cuda.symbolic import SymbolicSizes


@pytest.mark.parametrize("limits", [(0.0, 65504, -65504), (), (1.0, 100.0, -200.0)])
def test_a_guard_against_overflow_holds_in_a_fused_kernel(limits):
    def part(x, weight):
        return (torch.nan_to_num(x + x * weight, *limits),)

    x = torch.tensor([36000, -36000, 3, float("nan"), 32752, float("inf")], dtype=torch.float16, device=DEVICE)
    operands = [x, torch.ones_like(x)]
    plan = inductor.LoadedPlan(inductor.compile_part(part, operands), None, DEVICE)
    (actual,) = plan.kernel(())(operands)
    assert actual.isfinite().all() and torch.equal(actual, *part(*operands))


def test_a_plan_with_open_sizes_runs_at_other_ones():
    def part(gates, x, y):
        first, second = gates.view(-1, 1, 16).chunk(2, -1)
        return x * first + x, y * second + y

    symbols = SymbolicSizes()
    batch = symbols.size(2)
    shapes = [batch, 16], [batch, symbols.size(64), 8], [batch, symbols.size(36), 8]
    with symbols.compiling():
        plan = inductor.compile_part(part, [symbols.empty(shape, torch.float32, DEVICE) for shape in shapes])
    operands = [torch.randn(shape, device=DEVICE) for shape in ([3, 16], [3, 5, 8], [3, 7, 8])]
    torch.testing.assert_close(tuple(inductor.LoadedPlan(plan, None, DEVICE).kernel(())(operands)), part(*operands))
