"""Each pass, by the graph before and after it."""

import blocks
import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, noise, operators_in, recorded, run, traced
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trt_builder.compiler import passes
from trt_builder.kernels.int8_operators import int8_linear
from trt_builder.models.vae.families import LDM_VAE

X, IMAGE = noise(2, 6, WIDTH), noise(1, 6, 10, WIDTH)
ONE_IMAGE = IMAGE, (), (None, ())


def around(name, module):
    """The operators just before a pass, and after it."""
    for each in passes.PASSES:
        module.graph.eliminate_dead_code()
        before = operators_in(module)
        if each.run.__name__ == name or (each.tactics == (None,) and "shape" in list(module.graph.nodes)[-2].meta):
            each.run(module)
        if each.run.__name__ == name:
            module.graph.eliminate_dead_code()
            return before, operators_in(module)
    raise LookupError(name)


def test_each_pass_has_its_file_and_its_test():
    names = [each.run.__name__ for each in passes.PASSES]
    assert [each.run.__module__.rpartition(".")[2] for each in passes.PASSES] == names
    assert all(any(test.startswith(f"test_{name}") for test in globals()) for name in names)


def test_slice_splits_only_along_an_open_axis():
    block = Block(lambda block, x, count: (x.split([count, x.shape[1] - count], 1)[1], block.a(x).chunk(2, -1)[0]))
    before, after = around("slice_splits", recorded(block, X, 2))
    assert {"split_with_sizes", "split"} <= set(before) and "slice" not in before
    assert {"slice", "split"} <= set(after) and "split_with_sizes" not in after
    assert_close(run(traced(block, X, 2), block, X, 4), block(X, 4))


def by_halves(block, x, start=8):
    h = block.a(x)
    h[..., 0:8] *= 2
    return h[..., 0:8] + 1, h[..., start:16] + 1


def test_forward_slice_writes_spares_putting_the_tensor_together():
    before, after = around("forward_slice_writes", recorded(block := Block(by_halves), X))
    assert "slice_scatter" in before and "slice_scatter" not in after
    assert_close(run(traced(block, X), block, X), block(X))


def test_forward_slice_writes_leaves_a_read_that_overlaps_the_write():
    block = Block(lambda block, x: by_halves(block, x, 4))
    assert "slice_scatter" in around("forward_slice_writes", recorded(block, X))[1]
    assert_close(run(traced(block, X), block, X), block(X))


def test_ignore_strides():
    block = Block(lambda block, x: torch.empty_like(x, dtype=torch.float64).copy_(x[:, :1]).view(-1))
    before, after = around("ignore_strides", recorded(block, X))
    assert {"view", "copy", "empty_like"} <= set(before)
    assert after[-4:] == ["_to_copy", "expand", "clone", "reshape"] and "empty_like" not in after
    assert_close(run(traced(block, X), block, X), block(X))


def test_cancel_permutes():
    block = Block(lambda block, x: (F.silu(x.permute(2, 0, 1)) + block.a(x).permute(2, 0, 1)).div(1.0).permute(1, 2, 0))
    before, after = around("cancel_permutes", recorded(block, X))
    assert before.count("permute") == 3 and sorted(after) == ["add", "linear", "silu"]
    assert_close(run(traced(block, X), block, X), block(X))


def test_cancel_permutes_leaves_a_sum_of_different_orders():
    block, square = Block(lambda block, x: x.permute(0, 2, 1) + x.permute(0, 1, 2)), noise(2, 5, 5)
    assert_close(run(traced(block, square), block, square), block(square))


class Image(nn.Module):
    """A VAE's block, whose forward is `body(block, x)`."""

    def __init__(self, body, side=3):
        super().__init__()
        self.first, self.second = (nn.Conv2d(WIDTH, WIDTH, side, padding=side // 2) for _ in range(2))
        self.norm, self.body = nn.GroupNorm(4, WIDTH), body
        blocks.seed_weights(self, blocks.CPU).requires_grad_(False)

    def forward(self, x):
        return self.body(self, x)


def on_an_image(name, block):
    """Our operators before and after a pass. The result is right in PyTorch, and on our kernels if those cover it."""
    graph, expected = traced(block, *ONE_IMAGE, family=LDM_VAE), LDM_VAE.forward(block, *ONE_IMAGE)[0]
    for fused in {False, all(part.fused for part in graph.parts.values()) and not torch.cuda.is_available()}:
        assert_close(run(graph, block, *ONE_IMAGE, family=LDM_VAE, fused=fused)[0], expected, rtol=1e-4, atol=1e-4)
    sides = around(name, recorded(block, *ONE_IMAGE, family=LDM_VAE))
    return ([each for each in side if each not in ("weight", "permute", "clone")] for side in sides)


@pytest.mark.parametrize("inplace", [False, True])
def test_fuse_group_norm(inplace):
    block = Image(lambda block, x: F.silu(block.norm(block.first(x)), inplace))
    before, after = on_an_image("fuse_group_norm", block)
    assert (before, after) == (["convolve", "group_norm", "silu"], ["convolve", "group_norm"])
    (part,) = traced(block, *ONE_IMAGE, family=LDM_VAE).subgraphs.values()
    assert [args[2] for target, args, *_ in part.nodes if target == "convolve"] == [None]


def test_fuse_group_norm_leaves_the_bias_of_a_convolution_that_has_another_reader():
    block = Image(lambda block, x: F.silu(block.norm(h := block.first(x))) * h)
    assert list(on_an_image("fuse_group_norm", block))[1] == ["convolve", "group_norm", "mul"]


@pytest.mark.parametrize(("side", "fused"), [(3, ["upsample"]), (1, ["double", "convolve"])])
def test_fuse_upsample(side, fused):
    block = Image(lambda block, x: block.first(F.interpolate(x, scale_factor=2.0)), side)
    assert list(on_an_image("fuse_upsample", block)) == [["double", "convolve"], fused]


@pytest.mark.parametrize("side", [1, 3])
def test_fuse_residual(side):
    block = Image(lambda block, x: block.first(x) + block.second(x), side)
    assert list(on_an_image("fuse_residual", block)) == [["convolve", "convolve", "add"], ["convolve", "convolve"]]


def test_fuse_residual_leaves_a_sum_that_broadcasts():
    block = Image(lambda block, x: x[:, :1].relu() + block.first(x))
    assert "add" in list(on_an_image("fuse_residual", block))[1]


@pytest.mark.parametrize(
    ("device", "form", "fused"), [("cuda", "tanh", True), ("cuda", "none", False), ("cpu", "tanh", False)]
)
def test_fuse_gelu(device, form, fused):
    operands = (torch.empty(shape, dtype=torch.float16) for shape in ((2, 6, WIDTH), (WIDTH, WIDTH), (WIDTH,)))
    module = make_fx(lambda *given: F.gelu(F.linear(*given), approximate=form), tracing_mode="fake")(*operands)
    for node in module.graph.nodes:
        if "val" in node.meta:
            node.meta["val"].fake_device = torch.device(device)
    before, after = around("fuse_gelu", module)
    assert {"addmm", "gelu"} <= set(before) and ("addmm_gelu" in after, "gelu" in after) == (fused, not fused)


def test_use_int8_kernels_rounds_a_shared_input_once_and_takes_in_the_sum():
    def two_layers(x, weight, scale):
        first, second = (int8_linear(x, weight, scale, None, WIDTH) for _ in range(2))
        return x + first, second

    operands = X, torch.empty(WIDTH, WIDTH, dtype=torch.int8), torch.empty(WIDTH, 1)
    before, after = around("use_int8_kernels", module := make_fx(two_layers, tracing_mode="fake")(*operands))
    assert before == ["int8_linear", "int8_linear", "add"]
    assert (after.count("rotated"), after.count("int8_product")) == (1, 2)
    assert [each.target.__name__ for each in list(module.graph.nodes)[-1].args[0]] == ["int8_product.default"] * 2
