"""Splitting a block's graph into parts."""

import random

import blocks
import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, noise, run, traced
from torch.testing import assert_close

X = noise(2, 6, WIDTH)


def targets(nodes):
    return [node[0].removeprefix("aten.").partition(".")[0] for node in nodes]


def test_parts_lie_between_the_attentions():
    def twice(block, x):
        for _ in range(2):
            x = x + blocks.attend(block.a(x), block.b(x), block.c(x), 2, transformer_options={})
        return x

    outer = [name for name in targets(traced(Block(twice), X).nodes) if name in ("part", "attention")]
    assert outer == ["part", "attention", "part", "attention", "part"]


def test_no_part_copies_a_view_out():
    block = Block(lambda block, x, patch: patch(*block.a(x).chunk(2, -1)))
    graph = traced(block, X, torch.mul)
    (part,) = graph.subgraphs.values()
    assert targets(part.nodes) == ["input", "input", "linear", "output"] and "split" in targets(graph.nodes)
    assert_close(run(graph, block, X, torch.mul), block(X, torch.mul))


def test_a_part_has_only_the_weights_and_inputs_that_it_reads():
    graph = traced(Block(lambda block, x, unread: (block.c(x), block.a(block.norm(x)))[1]), X, noise(3))
    assert [part.layers for part in graph.parts.values()] == [("a.bias", "a.weight", "norm.bias", "norm.weight")]
    assert graph.inputs == (0,)


def test_a_size_that_no_input_has_comes_as_the_length_of_a_further_one():
    block = Block(lambda block, x, count: block.a(x)[:, :1].repeat(1, count, 1))
    graph = traced(block, X, 3)
    assert [part.dtypes for part in graph.parts.values()] == [("float32", "int32")]
    assert_close(run(graph, block, X, 7), block(X, 7))


def test_a_call_out_whose_result_is_not_used_still_runs_in_its_turn():
    block, seen = Block(lambda block, x, note: [note(block.a(x), 1.0), note(x, 2.0), block.b(x)][-1]), []
    run(traced(block, X, lambda *given: None), block, X, lambda x, mark: seen.append(mark))
    assert seen == [1.0, 2.0]


def test_equal_parts_of_different_traces_have_one_name():
    plain = traced(Block(lambda block, x: block.a(x).relu()), X)
    other = traced(Block(lambda block, first, x: block.a(x).relu()), noise(4, 5), noise(3, 9, WIDTH))
    assert plain.parts.keys() == other.parts.keys() != traced(Block(lambda block, x: block.b(x).relu()), X).parts.keys()


def test_wider_inputs_run_a_part_in_float32():
    block = Block(lambda block, x: (x.float() / 3).to(x.dtype))
    (part,) = traced(block, X.half()).parts.values()
    assert_close(part.function(block, X)[0], X / 3)


def _written_by_halves(block, x, y, patch):
    h = block.b(x)
    h[..., : WIDTH // 2] *= y[..., : WIDTH // 2]
    h[..., WIDTH // 2 :] += 1
    return torch.cat(h.chunk(2, -1)[::-1], -1)


def _joined_and_split(block, x, y, patch):
    first, second = block.c(torch.cat([x, y], 1)).split([x.shape[1], y.shape[1]], 1)
    return first - second


def _into_an_input(block, x, y, patch):
    return y.add_(x.tanh()) * 0.5


STEPS = [
    lambda block, x, y, patch: block.a(x),
    lambda block, x, y, patch: block.norm(x) * y,
    lambda block, x, y, patch: F.silu(x) + y,
    lambda block, x, y, patch: F.gelu(x, approximate="tanh") / x.shape[1],
    lambda block, x, y, patch: x.transpose(1, 2).softmax(-1).transpose(1, 2),
    lambda block, x, y, patch: (x.permute(2, 0, 1) + y.permute(2, 0, 1)).permute(1, 2, 0),
    lambda block, x, y, patch: x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2),
    lambda block, x, y, patch: x + torch.arange(x.shape[1], device=x.device)[:, None] * 0.1,
    lambda block, x, y, patch: torch.empty_like(x).copy_(y[:, :1]) + x,
    lambda block, x, y, patch: blocks.attend(block.a(x), block.b(y), block.c(y), 4, transformer_options={}),
    lambda block, x, y, patch: patch(x.flatten(0, 1)).view(x.shape),
    _written_by_halves,
    _joined_and_split,
    _into_an_input,
]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_block_that_is_traced_and_split_equals_itself(seed):
    chance = random.Random(seed)
    plan = [
        (chance.choice(STEPS), chance.randrange(at + 2), chance.randrange(at + 2)) for at in range(chance.randint(2, 7))
    ]

    def body(block, x, y, patch):
        values = [x, y]
        for step, first, second in plan:
            values.append(step(block, values[first], values[second], patch))
        return values[-1], values[-2]

    def arguments(batch, tokens):
        return noise(batch, tokens, WIDTH), noise(batch, tokens, WIDTH, seed=2), torch.sin

    graph = traced(block := Block(body), *arguments(2, 6))
    for sizes in ((2, 6), (chance.randint(2, 4), chance.randint(2, 20))):
        ours, theirs = arguments(*sizes), arguments(*sizes)
        assert_close(run(graph, block, *ours), block(*theirs))
        assert_close(ours[:2], theirs[:2])
