"""What the tracer makes of a block's code."""

import blocks
import pytest
import torch
from blocks import WIDTH, Block, noise, operators_in, recorded, run, traced
from torch import nn
from torch.testing import assert_close

from trt_builder.core.errors import NotCovered
from trt_builder.core.reasons import Code
from trt_builder.graph.operators import OPERATORS
from trt_builder.graph.printing import readable
from trt_builder.store.vocabulary import OUR_OPERATORS

X = noise(2, 6, WIDTH)


def attending(block, x, **kwargs):
    h = block.norm(x)
    return x + blocks.attend(block.a(h), block.b(h), block.c(h), 2, transformer_options={}, **kwargs)


def test_products_and_attentions_are_operators_of_one_fx_graph():
    module = recorded(Block(attending), X)
    assert isinstance(module, torch.fx.GraphModule)
    assert [name for name in operators_in(module) if name in OPERATORS and name != "weight"] == [
        *["linear"] * 3,
        "attention",
    ]


def test_a_trace_takes_other_batches_and_lengths_but_no_other_width():
    graph = traced(block := Block(attending), X[:1])
    for x in (noise(1, 6, WIDTH), noise(3, 11, WIDTH)):
        assert_close(run(graph, block, x), block(x))
    assert graph.sizes.solve((2, 6, 2 * WIDTH)) is None


def test_a_branch_on_a_size_becomes_a_guard():
    graph = traced(Block(lambda block, x: block.a(x) if x.shape[1] > 8 else block.b(x)), X)
    assert graph.sizes.solve((2, 8, WIDTH)) and graph.sizes.solve((2, 9, WIDTH)) is None


def test_a_whole_number_among_the_arguments_is_an_open_size():
    block = Block(lambda block, x, count: block.a(x[:, :count]) * count)
    assert_close(run(traced(block, X, 3), block, X, 5), block(X, 5))


def test_a_write_into_an_argument_is_repeated():
    def in_place(block, x):
        x += block.a(x)
        return x

    graph, ours, theirs = traced(block := Block(in_place), X.clone()), X.clone(), X.clone()
    assert_close(run(graph, block, ours), block(theirs))
    assert_close(ours, theirs)
    assert graph.written == graph.returned == ((0, 0),)


def test_a_function_among_the_arguments_is_a_call_out():
    block = Block(lambda block, x, patch: block.b(patch(block.a(x))))
    graph = traced(block, X, torch.sin)
    assert graph.targets == ["object 0"] and len(graph.parts) == 2
    assert_close(run(graph, block, X, torch.cos), block(X, torch.cos))


def test_a_result_of_another_length_than_its_input_may_have_any():
    block = Block(lambda block, x, patch: block.b(patch(block.a(x))))
    graph = traced(block, X, lambda x: x[:, :4])
    assert_close(run(graph, block, X, lambda x: x[:, :3]), block(X, lambda x: x[:, :3]))


class ReadsValues(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_layer_that_needs_values_costs_only_itself():
    block = Block(lambda block, x: block.b(block.odd(block.a(x))), odd=ReadsValues())
    graph = traced(block, X)
    assert [(call.target, call.reason.code) for call in graph.calls] == [("layer odd", Code.NEEDS_VALUES)]
    assert_close(run(graph, block, X), block(X))


def test_an_attention_with_a_mask_stays_the_hosts():
    block = Block(lambda block, x, mask: attending(block, x, mask=mask))
    graph = traced(block, X, mask := noise(6, 6))
    assert [(call.heads, call.reason) for call in graph.calls] == [(0, Code.ATTENTION_ARGUMENT("mask"))]
    assert_close(run(graph, block, X, mask), block(X, mask))


def keeping_state(block, x):
    block.last = x
    return x


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (lambda block, x: x + torch.randn_like(x), Code.UNKNOWN_OPERATOR),
        (lambda block, x: x + X, Code.UNKNOWN_TENSOR),
        (lambda block, x: x * x.max().item(), Code.NEEDS_VALUES),
        (lambda block, x: block.a(x[..., :3]), Code.OTHER_WIDTH),
        (keeping_state, Code.KEEPS_STATE),
    ],
)
def test_what_cannot_be_traced_has_its_code(body, code):
    with pytest.raises(NotCovered) as raised:
        traced(Block(body), X)
    assert raised.value.reason.code is code


def test_a_backend_that_needs_ranges_gets_them_around_the_example():
    sizes = traced(Block(attending), X, bounded=True).sizes
    assert all(sizes.low[name] <= value < sizes.high[name] for name, value in sizes.example.items())
    assert sizes.solve((2, 4096, WIDTH)) and sizes.solve((2, 1 << 20, WIDTH)) is None


def test_a_manifest_may_name_each_of_our_operators():
    assert OPERATORS.keys() | {"getitem"} == OUR_OPERATORS


def test_a_graph_prints_as_python_with_its_shapes():
    text = readable(traced(Block(attending), X))
    assert text.count("def ") == 3 and "trt_builder.attention(run, 0, [" in text
    assert f"""linear: "f32[s0, s1, {WIDTH}]" = trt_builder.linear(block, 'a', """ in text
    compile(text, "printed", "exec")


def test_a_weight_in_fp8_may_be_read_unless_it_has_a_scale():
    block = Block(lambda block, x: x + block.table.to(x.dtype))
    block.table = nn.Parameter(noise(WIDTH).to(torch.float8_e4m3fn), requires_grad=False)
    assert_close(run(traced(block, X), block, X), block(X))
    block.table_scale = nn.Parameter(torch.ones(1), requires_grad=False)
    with pytest.raises(NotCovered) as raised:
        traced(block, X)
    assert raised.value.reason.code is Code.READS_PACKED_WEIGHT
