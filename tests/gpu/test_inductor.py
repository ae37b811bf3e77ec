import functools
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from machine import DEVICE, DTYPE, ON_GPU
from torch.fx.experimental.proxy_tensor import make_fx

from trt_builder.backends import INDUCTOR, inductor
from trt_builder.compiler.passes import run_passes
from trt_builder.core.open_sizes import Constraints, allowing_ones, holds
from trt_builder.cuda.channels_last import channels_first, channels_last, convolution
from trt_builder.cuda.symbolic import SymbolicSizes
from trt_builder.graph.convolutions import SAME_3X3
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seeded_tensor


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


def test_a_plan_that_is_compiled_again_assumes_the_same_of_its_sizes():
    def constraints():
        symbols = SymbolicSizes()
        shape = [symbols.size(8192), symbols.size(24)]
        with symbols.compiling():
            inductor.compile_part(lambda x: (x.sum(0),), [symbols.empty(shape, torch.float32, DEVICE)])
        return Constraints(*json.loads(symbols.constraints([shape])))

    first = constraints()
    assert first.guards and constraints() == first


def test_a_guard_on_the_order_of_strides_allows_a_batch_of_one():
    half = ["FloorDiv", "both", 2]
    longer = ["StrictGreaterThan", ["Mul", "tokens", half], "tokens"]
    assert holds(allowing_ones(longer), {"both": 2, "tokens": 9})
    assert not holds(allowing_ones(["StrictGreaterThan", ["Mul", "both", 2], "tokens"]), {"both": 2, "tokens": 9})


def feed_forward(x, weight, bias, approximate="tanh"):
    return (F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), weight, bias), approximate=approximate),)


def with_its_input(x, weight, bias):
    return F.gelu(product := F.linear(x, weight, bias), approximate="tanh"), product


@pytest.mark.parametrize(
    ("part", "device", "fused"),
    [
        (feed_forward, "cuda", True),
        (feed_forward, "cpu", False),
        (functools.partial(feed_forward, approximate="none"), "cuda", False),
        (with_its_input, "cuda", False),
    ],
)
def test_gelu_joins_its_product_only_where_that_computes_the_same(part, device, fused):
    symbols = SymbolicSizes()
    shapes = [symbols.size(2), symbols.size(9), 64], [32, 64], [32]
    operands = [symbols.empty(shape, torch.float16) for shape in shapes]
    graph = make_fx(lambda *given: part(*given), tracing_mode="symbolic")(*operands)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default):
        node.meta["val"] = SimpleNamespace(is_cuda=device == "cuda", dtype=torch.float16)
    run_passes(graph, INDUCTOR)
    assert ("addmm_gelu" in graph.code, "aten.gelu" in graph.code) == (fused, not fused)


@pytest.mark.skipif(not ON_GPU, reason="Only kernels for a GPU have tiles and epilogues.")
@pytest.mark.parametrize("width", [32, 200, 256, 3072])
def test_our_tiles_and_the_epilogue_give_pytorchs_result(width):
    symbols = SymbolicSizes()
    shapes = [symbols.size(2), symbols.size(9), width], [64, width], [64]
    with symbols.compiling():
        examples = [symbols.empty(shape, DTYPE, DEVICE) for shape in shapes]
        plan = inductor.compile_part(
            lambda *given: feed_forward(*given), examples, functools.partial(run_passes, tactic=INDUCTOR)
        )
    operands = [torch.randn(shape, dtype=DTYPE, device=DEVICE) for shape in ([3, 77, width], *shapes[1:])]
    (actual,) = inductor.LoadedPlan(plan, None, DEVICE).kernel(())(operands)
    assert relative_error(actual, *feed_forward(*operands)) < 2e-3


@pytest.mark.parametrize("tf32", [True, False])
def test_a_convolution_in_float32_is_as_precise_as_the_hosts(tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    x, weight = (seeded_tensor(shape, torch.float32, DEVICE) for shape in ((1, 32, 32, 64), (64, 3, 3, 64)))
    expected = channels_last(F.conv2d(channels_first(x), channels_first(weight), padding=1))
    assert torch.equal(convolution(x, weight, *SAME_3X3), expected)
