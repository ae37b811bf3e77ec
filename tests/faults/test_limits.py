"""Odd names and settings, and the bounds on the queue and on automatic engines."""

import os

import pytest
from engines import add_engine, contents_of, probe, run_probe
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from machine import finish_builds

from trt_builder import Profile, TRTBuilderError
from trt_builder.core.errors import BuildFailed, NoEngineFits
from trt_builder.core.reasons import Code
from trt_builder.service import jobs
from trt_builder.service.jobs import JOBS
from trt_builder.service.orders import spec_to_rebuild
from trt_builder.store import Store, automatic

ODD = ["", ".", "..", "../plans", "/", "C:\\", "*", "<b>x</b>", "a b", "größe", "nul", "a\0b", "x" * 5000, "\udc80"]


def test_no_name_reaches_beyond_its_engine(store):
    before, name = contents_of(store), store.names()[0]

    @settings(derandomize=True, database=None, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.text())
    def refused(text):
        check(text)

    def check(text):
        assert store.find(text) is None
        store.keep(text)
        for action in (store.remove, lambda text: spec_to_rebuild(store, text)):
            with pytest.raises(NoEngineFits, match="no engine named"):
                action(text)

    refused()
    for text in [*ODD, f"{name}/", f"../engines/{name}", str(store.home / "engines" / name)]:
        check(text)
    assert contents_of(store) == before


def test_a_models_label_makes_no_path(own_store):
    assert add_engine(own_store, 512, b"plan", label="../<b>Größe 1</b>").name.startswith("bgre1b-512x512-")


def test_the_users_own_files_in_the_stores_folder_stay(own_store):
    theirs = [own_store.home / path for path in ("work/thesis/a.txt", "engines/v8/a.txt", "plans/a.plan", "engines/a")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    own_store.remove(add_engine(own_store, 512, b"plan").name)
    with pytest.raises(NoEngineFits):
        own_store.remove("v8")
    assert all(path.exists() for path in theirs) and own_store.summaries() == ([], {})


@pytest.mark.parametrize("value", ["nan", "-1", "0", "1e99", "²", "9" * 5000])
def test_a_setting_that_is_no_number_is_named(own_store, monkeypatch, value):
    monkeypatch.setenv("TRT_BUILDER_TIMEOUT", value)
    with pytest.raises(TRTBuilderError, match=r"TRT_BUILDER_TIMEOUT is .* whole number"):
        probe(own_store).build(Profile.of(32, 32)).wait()


def test_the_queue_and_its_history_are_bounded(store):
    profiles = [Profile.of(64 + 8 * index, 64) for index in range(200)]
    with store.lock(f"build-{probe(store).request(profiles[0]).spec.name}"):
        waiting = [probe(store).build(profile) for profile in profiles[: jobs.MAX_PENDING]]
        with pytest.raises(BuildFailed, match="32 builds are waiting"):
            probe(store).build(profiles[-1])
        assert Code.CANNOT_BUILD in run_probe(Store(store.home / "other"), 56, "build in background").codes
        assert probe(store).build(profiles[1]) is waiting[1] and probe(store).build(Profile.of(32, 32)).engine
        waiting[-1].cancel()
        for profile in profiles[jobs.MAX_PENDING :]:
            probe(store).build(profile).cancel()
        assert len(JOBS.all()) <= jobs.MAX_PENDING + jobs.MAX_ENDED + 1
        JOBS.cancel_all(store)


def test_automatic_engines_go_by_last_use_and_the_users_never(own_store, monkeypatch):
    def add(side, is_automatic=True, size=400_000):
        return add_engine(own_store, side, bytes([side]) * size, automatic=is_automatic).name

    monkeypatch.setenv("TRT_BUILDER_AUTO_MB", "1")
    own, adopted = add(64, False, 3_000_000), add(72)
    own_store.keep(adopted)
    add(64, size=3_000_000)  # A loader mends the user's engine.
    used, idle = add(80), add(88)
    for age, name in enumerate((used, idle)):
        os.utime(automatic.mark_of(own_store, name), (age, age))
    automatic.note_use(own_store, used)
    newest = add(96)
    assert set(own_store.names()) == {own, adopted, used, newest} and len(list(own_store.home.glob("plans/*"))) == 4
    too_large = add(104, size=2_000_000)
    assert set(own_store.names()) == {own, adopted, too_large}
    monkeypatch.setattr(automatic, "MAX_ENGINES", 2)
    for side in range(112, 152, 8):
        add(side, size=1)
    assert len(own_store.names()) == 4 and all(map(own_store.find_intact, (own, adopted)))


def test_an_engine_is_automatic_until_the_user_asks_for_it(store):
    def marked():
        return [name[:11] for name in store.names() if automatic.mark_of(store, name).exists()]

    for side in (56, 64):
        run_probe(store, side, "build in background")
    probe(store).build(Profile.of(64, 64))
    finish_builds()
    assert len(store.names()) == 4 and marked() == ["probe-56x56"]
    assert probe(store).build(Profile.of(56, 56)).engine and marked() == []
