"""Each pass, by the graph before and after it."""

import functools
import re
from types import SimpleNamespace

import blocks
import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, noise, operators_in, recorded, run, traced
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trt_builder.backends import INDUCTOR_FP8, inductor
from trt_builder.compiler import passes
from trt_builder.compiler.passes.rewriting import HAS_KERNELS
from trt_builder.core.errors import NotCovered
from trt_builder.kernels.int8_operators import PRODUCT, int8_linear
from trt_builder.models.vae.families import LDM_VAE
from trt_builder.runtime.block.attention import Attention
from trt_builder.weights.formats import Fp8
from trt_builder.weights.seeded import on_meta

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


def by_segments(block, x, table, segments):
    h = block.norm(x)
    for start, end, row in segments:
        h[start:end].mul_(1 + table[row]).add_(table[row])
    y = block.a(h)
    for start, end, row in segments:
        x[start:end].addcmul_(y[start:end], table[row])
    return x


def assert_same_by_segments(graph, block, tokens, segments):
    given = noise(3, WIDTH, seed=2), segments
    assert_close(run(graph, block, noise(tokens, WIDTH), *given), block(noise(tokens, WIDTH), *given))


def test_merge_segments_gives_one_part_for_any_segments():
    block, given = Block(by_segments), (noise(12, WIDTH), noise(3, WIDTH))
    two, three = [(0, 5, 2), (5, 12, 0)], [(0, 3, 1), (3, 7, 2), (7, 12, 0)]
    graph = traced(block, *given, three)
    assert "slice_scatter" not in str(graph.subgraphs) and graph.parts.keys() == traced(block, *given, two).parts.keys()
    assert_same_by_segments(graph, block, 40, [(0, 20, 1), (20, 22, 2), (22, 40, 0)])
    for gap_or_overlap in ([(0, 3, 1), (4, 7, 2), (7, 12, 0)], [(0, 5, 1), (3, 7, 2), (7, 11, 0)]):
        with pytest.raises(NotCovered):
            run(graph, block, *given, gap_or_overlap)


@pytest.mark.parametrize("segments", [[(0, 3, 1), (4, 12, 2)], [(0, 5, 1), (3, 12, 2)], [(0, 5, 1), (5, 11, 2)]])
def test_merge_segments_leaves_those_that_do_not_tile_the_sequence(segments):
    graph = traced(block := Block(by_segments), noise(12, WIDTH), noise(3, WIDTH), segments)
    assert "segment_rows" not in str(graph.nodes)
    assert_same_by_segments(graph, block, 12, segments)


def test_merge_segments_leaves_a_segment_that_reads_another():
    def from_the_first(block, x, table, segments):
        h = block.a(x)
        for start, end, row in segments:
            h[start:end] += table[row] * h[0:4]
        return h

    graph = traced(block := Block(from_the_first), noise(8, WIDTH), noise(3, WIDTH), segments := [(0, 4, 1), (4, 8, 2)])
    assert_same_by_segments(graph, block, 8, segments)


def attending(block, x, table, norm, split=False, heads_first=False):
    """Two heads of 64, of which `table` may rotate a share."""
    q, k, v = block.wide(x).chunk(3, -1)
    q, k = (F.rms_norm(each, (128,), block.gain, 1e-6) if norm == "all heads" else each for each in (q, k))
    q, k, v = (each.unflatten(-1, (2, 64)) for each in (q, k, v))
    q, k = (F.rms_norm(each, (64,), block.gain[:64], 1e-6) if norm == "each head" else each for each in (q, k))
    q, k = (F.layer_norm(each, (64,)) if norm == "another" else each for each in (q, k))
    q, k, v, table = (each.transpose(1, 2) if heads_first else each for each in (q, k, v, table))
    width = 2 * table.shape[3]
    q, k = (
        torch.cat([blocks.rotated(each[..., :width], table, split), each[..., width:]], -1)
        if width < 64
        else blocks.rotated(each, table, split)
        for each in (q, k)
    )
    given = (each if heads_first else each.flatten(2) for each in (q, k, v))
    return blocks.attend(*given, 2, skip_reshape=heads_first, transformer_options={})


@pytest.mark.parametrize(
    ("norm", "split", "heads_first", "table", "fields"),
    [
        ("each head", True, False, (1, 24), {"eps", "weight"}),
        ("each head", False, True, (1, 32), {"eps", "weight"}),
        ("all heads", True, False, (2, 32), {"factors", "weight"}),
        ("all heads", False, True, (1, 32), {"factors", "weight"}),
        ("another", False, True, (1, 32), set()),
    ],
)
def test_fuse_attention_inputs_takes_the_norm_and_the_rotation_out_of_the_part(norm, split, heads_first, table, fields):
    body = functools.partial(attending, norm=norm, split=split, heads_first=heads_first)
    block = Block(body, wide=nn.Linear(WIDTH, 384), gain=nn.Parameter(torch.empty(128)))
    block.gain += 1
    graph = traced(block, X, noise(2, 6, *table, 2, 2))
    (step,) = (step for step in graph.steps if step.what in graph.calls)
    q, k, _, _ = Attention(step.what, step.inputs(graph.sizes.example, on_meta)).given
    for each in (q, k):
        assert {name for name in ("eps", "factors", "weight") if getattr(each, name) is not None} == fields
        assert each.table.shape[2:4] == table and each.split == split and each.is_spare == (norm != "another")
    assert not re.search("stack|aten.cat|rotary", str(graph.subgraphs))
    given = noise(3, 9, WIDTH), noise(3, 9, *table, 2, 2)
    assert_close(run(graph, block, *given), block(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "spare"), [((0, 1), [False, True]), ((120, 130), [False, False]), ((256, 300), [True] * 2)]
)
def test_fuse_attention_inputs_lets_no_kernel_write_over_what_is_read_later(columns, spare):
    def reads_again(block, x, table):
        wide = block.wide(x)
        return attending(SimpleNamespace(wide=lambda x: wide), x, table, None) * wide[..., slice(*columns)].mean()

    graph = traced(Block(reads_again, wide=nn.Linear(WIDTH, 384)), X, noise(2, 6, 1, 32, 2, 2))
    assert [args[-1] for target, args, _, _ in graph.nodes if target == "operand"][:2] == spare


def test_fuse_attention_inputs_leaves_a_rotation_over_other_heads_than_the_attentions():
    def in_one_head(block, x, table):
        q, k, v = block.wide(x).chunk(3, -1)
        q, k = (blocks.rotated(each.unflatten(-1, (2, 64)), table).flatten(2) for each in (q, k))
        return blocks.attend(q, k, v, 1, transformer_options={})

    graph = traced(Block(in_one_head, wide=nn.Linear(WIDTH, 384)), X, noise(2, 6, 1, 32, 2, 2))
    assert graph.calls[0].heads == 1 and "operand" not in str(graph.nodes)


def test_fuse_attention_inputs_only_takes_the_marks_away_where_our_kernels_cannot_run():
    block = Block(functools.partial(attending, norm=None), wide=nn.Linear(WIDTH, 384))
    module = recorded(block, X, noise(2, 6, 1, 32, 2, 2))
    module.meta[HAS_KERNELS] = False
    before, after = around("fuse_attention_inputs", module)
    assert "rotary" in before and after == [name for name in before if name != "rotary"]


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


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_split_float32_inputs_keeps_sixteen_bits_of_any_size(stored):
    def two_layers(x, weight, scale, bias):
        return F.linear(x, weight.float() * scale, bias), F.linear(x, weight.float())

    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((1, 4, WIDTH), (8, WIDTH)))
    x *= torch.tensor([1e-9, 1, 1e7, 0]).view(4, 1)
    operands = x, (20 * weight).to(stored), torch.rand(8, 1, generator=generator), torch.zeros(8)
    module = make_fx(two_layers, tracing_mode="fake")(*operands)
    for node in (node for node in module.graph.nodes if "val" in node.meta):
        node.meta["val"].fake_device = torch.device("cuda")
    before, after = around("split_float32_inputs", module)
    assert {"mm", "addmm"} <= set(before) - set(after)
    assert (after.count("stack"), after.count("wide_product")) == (1, 2)
    for actual, expected in zip(module(*operands), two_layers(*operands), strict=True):
        assert ((actual - expected).norm(dim=-1) <= 2e-5 * expected.norm(dim=-1)).all()


def test_store_tables_keeps_the_sines_of_places_and_not_those_of_values():
    def rotate(x):
        table, own = torch.arange(x.shape[1])[:, None].cos(), x[..., :1].sin()
        return (x * table.expand(x.shape) + own.expand(x.shape),)

    module = make_fx(rotate, tracing_mode="symbolic")(X)
    before, after = around("store_tables", module)
    assert "table" not in before and after.count("table") == 1
    module.recompile()
    assert_close(module(X), rotate(X))


def test_use_int8_kernels_rounds_a_shared_input_once():
    def two_layers(x, weight, scale):
        first, second = (int8_linear(x, weight, scale, None, WIDTH) for _ in range(2))
        return x + first, second

    operands = X, torch.empty(WIDTH, WIDTH, dtype=torch.int8), torch.empty(WIDTH, 1)
    before, after = around("use_int8_kernels", make_fx(two_layers, tracing_mode="fake")(*operands))
    assert before == ["int8_linear", "int8_linear", "add"]
    assert (after.count("rotated"), after.count("int8_product")) == (1, 2)


def in_fp8(x, weight):
    return Fp8().linear(x, {"weight": weight}, None, True, {})


def feed_forward_in_fp8(activation, width=64):
    def part(x, up, down):
        return x + in_fp8(activation(in_fp8(x, up)), down)

    weights = (torch.empty(shape, dtype=torch.float8_e4m3fn) for shape in ((64, WIDTH), (WIDTH, width)))
    return make_fx(part, inductor._DECOMPOSITIONS, tracing_mode="fake")(X.half(), *weights)


def test_use_fp8_kernels_takes_the_place_of_cublas():
    before, after = around("use_fp8_kernels", feed_forward_in_fp8(F.relu))
    assert before.count("_scaled_mm") == after.count("int8_product") == 2 and "_scaled_mm" not in after
    twice = make_fx(lambda x, weight: in_fp8(x, weight) * in_fp8(x, weight), tracing_mode="fake")
    before, after = around("use_fp8_kernels", twice(X.half(), torch.empty(WIDTH, WIDTH, dtype=torch.float8_e4m3fn)))
    assert (before.count("clamp"), after.count("clamp")) == (2, 1)


@pytest.mark.parametrize(
    ("activation", "width", "fused"),
    [
        (F.gelu, 64, "gelu"),
        (lambda h: F.silu((halves := h.chunk(2, -1))[0]) * halves[1], 32, "swiglu"),
        (lambda h: F.silu((halves := h.chunk(2, -1))[1]) * halves[0], 32, ""),
        (lambda h: (gate := F.silu((halves := h.chunk(2, -1))[0])) * halves[1] + gate, 32, ""),
        (lambda h: F.gelu(h) + h, 64, ""),
    ],
)
def test_fuse_epilogues_takes_in_an_activation_with_its_rounding_and_the_sum(activation, width, fused):
    passes.run_passes(module := feed_forward_in_fp8(activation, width), INDUCTOR_FP8)
    up, down = ((*node.args, *[""] * 4) for node in module.graph.nodes if node.target is PRODUCT)
    assert up[8] == fused and (up[5] == torch.float8_e4m3fn) == bool(fused) and down[7].op == "placeholder"
    assert operators_in(module).count("clamp") == 2 - bool(fused)
