"""Which parts treat each token by itself, and that those give the same in chunks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from blocks import WIDTH, Block, noise, replica, traced
from torch import nn
from torch.testing import assert_close

from trt_builder.core.open_sizes import shape_under
from trt_builder.graph.part import with_weights
from trt_builder.models.stages import IMAGE_STAGE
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
    monkeypatch.setattr(chunks, "STRIP_BYTES", 1000)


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
        actual = chunks.chunks_for(part, [x.shape for x in inputs]).run(run, inputs)
    assert lengths == [256] * 3
    assert_close(sorted(actual, key=torch.numel), sorted(block(*inputs), key=torch.numel))
    assert chunks.chunks_for(part, [(2, 200, WIDTH), (2, 1, WIDTH)]) is None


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
        lambda h: torch.cat([h, -h], 1)[:, 1::2],
        lambda h: h.repeat(1, 2, 1).unflatten(1, (-1, 2))[:, :, 0],
    ],
)
def test_a_part_in_which_tokens_meet_or_know_their_place_runs_whole(middle):
    _, part, _ = part_of(middle)
    shapes = [(1, TOKENS if shape[1] != 1 else 1, WIDTH) for shape in part.shapes]
    assert chunks.chunks_for(part, shapes) is None


@pytest.mark.parametrize("frames_first", [True, False])
def test_a_part_that_is_modulated_frame_by_frame_runs_in_chunks_of_whole_frames(frames_first):
    def by_frame(block, x, gates, patches):
        spread = gates[:, :, None].expand(-1, -1, patches, -1)
        return x + (spread if frames_first else spread.transpose(1, 2)).flatten(1, 2) * block.down(block.up(x).relu())

    block = Block(by_frame, up=nn.Linear(WIDTH, 64), down=nn.Linear(64, WIDTH))
    graph, given = (
        traced(block, noise(1, 15, WIDTH), noise(1, 3, WIDTH), 5),
        (noise(1, 1001, WIDTH), noise(1, 7, WIDTH)),
    )
    (step,), copy = graph.steps, replica(block)
    sizes = 1, 1001, WIDTH, 1, 7, WIDTH, 143
    shapes = [shape_under(shape, graph.solve(sizes)) for shape in step.shapes]
    inputs = [next((x for x in given if x.shape == shape), torch.empty(shape, dtype=torch.int32)) for shape in shapes]
    found = chunks.chunks_for(step.what, shapes)
    assert (found.count, found.length) == ((7, 4) if frames_first else (143, 72))
    with with_weights(copy, step.what.weights(block)):
        assert_close(found.run(functools.partial(step.what.function, copy), inputs), [block(*given, 143)])
    assert not frames_first or chunks.shorter_sizes(graph, sizes, [143]) == (1, 286, WIDTH, 1, 2, WIDTH, 143)


def convolving(middle):
    def body(block, x):
        return block.last(F.silu(middle(block, block.first(x))))

    layers = {"first": {"padding": 1}, "last": {"padding": 1}, "wide": {"padding": 2, "dilation": 2}}
    layers |= {"halving": {"padding": 1, "stride": 2}, "valid": {}, "round": {"padding": 1, "padding_mode": "circular"}}
    block = Block(body, group=nn.GroupNorm(2, 4), **{name: nn.Conv2d(4, 4, 3, **x) for name, x in layers.items()})
    (part,) = traced(block, noise(1, 10, 12, 4), family=IMAGE_STAGE).parts.values()
    return block, part


@pytest.mark.parametrize(
    "middle",
    [
        lambda block, h: h,
        lambda block, h: h + block.wide(F.normalize(h, dim=1)),
        lambda block, h: block.wide(block.first(F.interpolate(h, scale_factor=2.0))),
    ],
)
def test_an_images_convolutions_give_the_same_in_strips(middle):
    (block, part), heights = convolving(middle), []
    copy = replica(block)
    for height in (64, 65, 97, 131):
        x, found = noise(1, height, 6, 4), chunks.chunks_for(part, [(1, height, 6, 4)])
        with with_weights(copy, part.weights(block)):
            actual = found.run(lambda some: heights.append(some.shape[1]) or part.function(copy, some), [x])
        assert_close(actual, [IMAGE_STAGE.forward(block, x)])
    assert len(set(heights)) <= 4 and max(heights) < 64
    assert chunks.chunks_for(part, [(2, 131, 6, 4)]) is None


@pytest.mark.parametrize(
    "middle",
    [
        lambda block, h: block.group(h),
        lambda block, h: block.halving(h),
        lambda block, h: block.valid(h),
        lambda block, h: block.round(h),
        lambda block, h: h - h.mean((2, 3), keepdim=True),
    ],
)
def test_convolutions_run_whole_if_far_rows_meet_or_rows_move(middle):
    assert chunks.chunks_for(convolving(middle)[1], [(1, 132, 6, 4)]) is None
