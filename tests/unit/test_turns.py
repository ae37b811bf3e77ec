"""When the tuner gets the card, and which of its timings count."""

import itertools
import random

import pytest

from trt_builder.cuda.timing import MAX_ROUNDS, race
from trt_builder.service.turns import SHARE, Turns


class Day:
    """A queue that is never idle, and a tuner that needs turns of some lengths, on a clock of their own."""

    def __init__(self, lengths):
        self.now, self.paused, self.lengths, self.turn_ends = 0.0, 0.0, list(lengths), None
        self.is_busy, self.is_building = True, False
        self.turns = Turns(lambda: self.is_busy, lambda: self.is_building, lambda: self.now)
        self.turns._running.wait = lambda seconds: self.turns._running.is_set()
        self.turns.want()

    def tick(self, seconds=0.05):
        self.now += seconds
        if self.turn_ends is not None and self.now >= self.turn_ends:
            self.lengths, self.turn_ends = self.lengths[self.turns.is_undisturbed() :], None
            self.turns.want() if self.lengths else self.turns.end()
        if self.turns.grant():
            self.turn_ends = self.now + self.lengths[0]

    def image(self, seconds, **options):
        before = self.now
        self.turns.pause(lambda: None, self.tick, **options)
        self.paused += self.now - before
        for _ in range(20):
            self.tick(seconds / 20)


@pytest.mark.parametrize("seed", range(8))
def test_a_queue_that_is_never_idle_gets_tuned_for_a_fiftieth_of_its_time(seed):
    draw = random.Random(seed)
    day = Day(draw.choice([0.1, 0.5, 1.5, 9]) for _ in range(20))
    needed, image = sum(day.lengths), draw.choice([0.5, 10, 300])
    while day.lengths:
        day.image(image)
        assert day.paused <= SHARE * day.now + 0.05 and day.now < 5 * needed / SHARE


def test_an_idle_host_is_never_paused_and_its_next_image_voids_the_turn():
    day = Day([0.5, 5])
    day.is_busy = False
    for _ in range(40):
        day.tick()
    assert day.lengths == [5] and day.turns.is_undisturbed()
    day.is_busy = True
    day.image(10)
    assert day.lengths == [5] and not day.paused


def test_an_urgent_tuning_takes_one_pause_but_none_beside_a_build():
    day = Day([3, 4])
    day.is_building = True
    day.image(1, until_done=True)
    assert not day.paused
    day.is_building = False
    day.image(1, until_done=True)
    assert not day.lengths and day.paused == pytest.approx(7, abs=0.3)


def test_a_cancel_ends_a_pause():
    def cancel():
        day.tick()
        raise KeyboardInterrupt

    day = Day([3])
    with pytest.raises(KeyboardInterrupt):
        day.turns.pause(lambda: None, cancel, until_done=True)
    assert not day.turns.is_undisturbed() and not day.turns.grant()


def timers(true_ms, slowdowns):
    return [lambda ms=ms: ms * next(slowdowns) for ms in true_ms]


@pytest.mark.parametrize("start", range(9))
def test_a_burst_of_another_programs_work_changes_no_timing(start):
    slowdowns = itertools.chain([1] * start, [4] * 7, itertools.repeat(1))
    assert race(timers([2.0, 1.5, 3.0], slowdowns)) == ([2.0, 1.5, 3.0], True)


def test_beside_a_program_that_hardly_rests_a_lucky_sample_does_not_decide():
    slowdowns = itertools.chain([2.5, 1], itertools.repeat(2.5))
    assert race(timers([0.45, 0.8], slowdowns)) == (pytest.approx([0.45, 0.8]), False)


def test_timings_that_never_settle_say_so():
    slowdowns = iter([1, 3, 3, 1] * (MAX_ROUNDS // 2))
    assert race(timers([2.0, 1.5], slowdowns)) == ([2.0, 1.5], False)
