"""Which blocks run as CUDA graphs: none, one that all of a kind share, or their own."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from machine import DEVICE, LATENT_TOLERANCE, ON_GPU, copy_store
from small_models import FLUX, assert_same
from test_block_features import timed_at
from workflow import loader, report

from trt_builder.cuda.backlog import LONG_MS, Backlog
from trt_builder.cuda.card_times import CardTimes
from trt_builder.cuda.torch_api import stall
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.block import replays, segment
from trt_builder.runtime.engine import LAUNCHES_TIMED
from trt_builder.runtime.executor import Executor

sample = FLUX.sample
KINDS, BLOCKS, STEPS = 2, 4, 3


@pytest.fixture
def captures(monkeypatch):
    """For each capture, whether the graph takes its weights as inputs."""
    capture, found = Executor._capture, []

    def noting(executor, segment, outcome):
        found.append(len(segment.graph_inputs()) > len(segment.inputs))
        return capture(executor, segment, outcome)

    monkeypatch.setattr(Executor, "_capture", noting)
    return found


def test_short_blocks_are_replayed_and_the_first_image_repeats(flux, monkeypatch):
    timed_at(monkeypatch, 0)
    expected, fast = sample(flux), loader(flux)
    first = sample(fast)
    assert report(fast).block_replays == 3 * 4 and relative_error(first, expected) < LATENT_TOLERANCE
    sample(fast, width=88)
    assert torch.equal(sample(fast), first)
    accelerator = fast.get_attachment("trt_builder")
    assert accelerator.holds_memory
    fast.detach()
    assert not accelerator.holds_memory


@pytest.mark.parametrize(("part_ms", "max_bytes"), [(1e6, 1 << 30), (0, 0)])
def test_long_blocks_run_on_plans_without_graphs(flux, monkeypatch, part_ms, max_bytes):
    timed_at(monkeypatch, part_ms)
    monkeypatch.setattr(segment, "MAX_GRAPH_BYTES", max_bytes)
    fast = loader(flux)
    assert_same(sample, fast, flux)
    assert not report(fast).block_replays and not fast.get_attachment("trt_builder").holds_memory


def test_a_block_gets_a_graph_once_its_python_is_known_to_outlast_it(flux, shared_store, own_store, monkeypatch):
    copy_store(shared_store, own_store)  # Its engine has then not run before.
    timed_at(monkeypatch, 1e-6)
    fast = loader(flux)
    sample(fast, steps=LAUNCHES_TIMED)
    assert 0 < report(fast).block_replays < 4 * LAUNCHES_TIMED
    assert_same(sample, fast, flux)
    assert report(fast).block_replays == 3 * 4


def test_whether_a_block_gets_a_graph_follows_its_size(flux, monkeypatch):
    timed_at(monkeypatch, 1, launch_ms=30)
    fast = loader(flux)
    sample(fast)
    assert report(fast).block_replays
    assert_same(sample, fast, flux, width=64 * 40, steps=1)
    assert not report(fast).block_replays


def test_real_runs_overrule_the_tuners_timings(flux, monkeypatch):
    for tuned, real, replayed in ((1e6, 1, STEPS * BLOCKS), (0, 1e6, 0)):
        timed_at(monkeypatch, tuned, launch_ms=30)
        monkeypatch.setattr(CardTimes, "ms", lambda *_, real=real: real)
        assert_same(sample, fast := loader(flux), flux)
        assert report(fast).block_replays == replayed


def test_a_new_prompt_or_size_costs_one_capture_for_each_kind(flux, monkeypatch, captures):
    timed_at(monkeypatch, 0, launch_ms=30)
    fast = loader(flux)
    for count, request in enumerate(({}, {"tokens": 17}, {"width": 88}), 1):
        assert_same(sample, fast, flux, **request)
        assert captures == [True] * KINDS * count and report(fast).block_replays == STEPS * BLOCKS


def test_while_the_card_is_far_behind_a_size_that_recurs_gets_its_own_graphs(flux, monkeypatch, captures):
    timed_at(monkeypatch, 0, launch_ms=30)
    fast, behind = loader(flux), [True]
    monkeypatch.setattr(Backlog, "is_long", lambda _: behind[0])
    expected, runs = assert_same(sample, fast, flux), report(fast).plan_runs
    assert not captures and not report(fast).block_replays
    for behind[0], replayed in ((True, BLOCKS), (True, 0), (False, STEPS * BLOCKS)):
        assert torch.equal(sample(fast), expected)
        assert (captures, report(fast).block_replays, report(fast).plan_runs) == ([False] * BLOCKS, replayed, runs)


def test_no_graph_is_shared_where_copying_the_weights_takes_longer_than_the_python(flux, monkeypatch, captures):
    timed_at(monkeypatch, 0, launch_ms=30)
    monkeypatch.setattr(replays, "copy_ms", lambda size, device: 100)
    fast = loader(flux)
    for expected in ([], [False] * BLOCKS):
        assert_same(sample, fast, flux)
        assert captures == expected


def test_graphs_for_prompts_of_nearly_one_length_share_their_buffers(flux, monkeypatch):
    timed_at(monkeypatch, 0, launch_ms=30)
    fast, held = loader(flux), []
    for tokens in range(500, 504):
        sample(fast, tokens=tokens, steps=1)
        held.append(sum(map(len, fast.get_attachment("trt_builder").network.executor._pool._shared.values())))
    assert held[0] == held[-1] > 0


@pytest.mark.parametrize(("card_ms", "needed"), [(1.5, 15), (5, 5), (100, 2)])
def test_a_backlog_is_long_by_the_time_of_its_blocks(card_ms, needed, monkeypatch):
    def record_event():
        number = next(launched)
        return SimpleNamespace(query=lambda: number <= finished)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=record_event))
    backlog, launched, finished = Backlog(torch.device("cuda")), itertools.count(1), 0
    for _ in range(needed):
        assert not backlog.is_long()
        backlog.add_block(card_ms)
    assert backlog.is_long()
    finished = 1
    assert not backlog.is_long()


@pytest.mark.skipif(not ON_GPU, reason="Only a card lags behind Python.")
def test_the_backlog_is_long_until_the_card_has_caught_up():
    backlog = Backlog(DEVICE)
    stall(1 << 30)
    for _ in range(2):
        backlog.add_block(LONG_MS)
    assert backlog.is_long()
    torch.cuda.synchronize()
    assert not backlog.is_long()


@pytest.mark.skipif(not ON_GPU, reason="Only a card lags behind Python.")
def test_the_time_of_real_work_is_known_once_the_card_has_done_it():
    times = CardTimes(DEVICE)
    known = [None]
    for cycles in (1 << 29, 1 << 26):
        with times.timing("work"):
            stall(cycles)
        assert times.ms("work") == known[-1]
        torch.cuda.synchronize()
        known.append(times.ms("work"))
    assert known[1] > 4 * known[2] > 0


def test_a_block_that_waits_for_the_bus_gets_no_graph(flux, monkeypatch):
    """Its buffers would only push more weights off the card."""
    timed_at(monkeypatch, 0, launch_ms=30)
    monkeypatch.setattr(segment, "upload_ms", lambda size, device: 100)
    assert_same(sample, fast := loader(flux), flux)
    assert not report(fast).block_replays
