"""Which parts treat each token by itself, and that those give the same in chunks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, noise, replica, traced
from torch import nn
from torch.testing import assert_close

from trt_builder.graph.part import with_weights
from trt_builder.runtime.block import chunks

TOKENS = 700


def feed_forward(block, x, gate, middle=lambda h: h):
    h = middle(F.gelu(block.up(block.norm(x))))
    return x + gate * block.down(h), block.a(gate)


def part_of(middle):
    block = Block(functools.partial(feed_forward, middle=middle), up=nn.Linear(WIDTH, 64), down=nn.Linear(64, WIDTH))
    (part,) = traced(block, noise(2, 20, WIDTH), noise(2, 1, WIDTH)).parts.values()
    return block, part, [noise(2, TOKENS, WIDTH), noise(2, 1, WIDTH)]


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_BYTES", 100_000)


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: h,
        lambda h: (h.unflatten(-1, (4, 16)) * h.unflatten(-1, (4, 16)).mean(-1, keepdim=True)).flatten(2),
        lambda h: torch.cat(h.transpose(1, 2).chunk(2, 1)[::-1], 1).transpose(1, 2),
    ],
)
def test_a_token_wise_part_gives_the_same_in_chunks(middle):
    block, part, inputs = part_of(middle)
    lengths, copy = [], replica(block)

    def run(x, gate):
        lengths.append(x.shape[1])
        return part.function(copy, x, gate)

    with with_weights(copy, part.weights(block)):
        actual = chunks.in_chunks(run, inputs, *chunks.chunking(part, [x.shape for x in inputs]))
    assert lengths == [256] * 3
    assert_close(sorted(actual, key=torch.numel), sorted(block(*inputs), key=torch.numel))
    assert chunks.chunking(part, [(2, 200, WIDTH), (2, 1, WIDTH)]) is None


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: h - h.mean(1, keepdim=True),
        lambda h: h.softmax(1),
        lambda h: h.cumsum(1),
        lambda h: h.roll(1, 1),
        lambda h: h + h[:, :1],
        lambda h: h / h.shape[1],
        lambda h: h + torch.arange(h.shape[1])[:, None],
        lambda h: h.transpose(1, 2).reshape(h.shape),
        lambda h: torch.cat([h[:, 3:], h[:, :3]], 1),
        lambda h: h * h.abs().amax(),
    ],
)
def test_a_part_in_which_tokens_meet_or_know_their_place_runs_whole(middle):
    _, part, _ = part_of(middle)
    assert (
        chunks.chunking(
            part, [(2, TOKENS, WIDTH) if len(shape) == 3 and shape[1] != 1 else (2, 1, WIDTH) for shape in part.shapes]
        )
        is None
    )
