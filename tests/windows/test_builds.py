"""Build processes, locks and open files, as Windows has them."""

import subprocess
import sys
import threading

import psutil
import pytest
from engines import add_engine, contents_of, manifest_path, probe, run_probe
from machine import assert_ran_on_plans, wait_until
from test_broken_builds import HOST, NEW

from trt_builder import Profile
from trt_builder.core.errors import BuildFailed, StoreUnwritable
from trt_builder.core.records import to_json
from trt_builder.store import Store

MAX_PATH = 260


def builders():
    return [each for each in psutil.Process().children(recursive=True) if "launch.py" in " ".join(each.cmdline())]


def test_a_store_with_a_long_name_in_other_letters(tmp_path):
    store = Store(tmp_path / ("模型 ü " * 30)[: 150 - len(str(tmp_path))].strip() / "store")
    probe(store).build(Profile.of(32, 32)).wait()
    assert_ran_on_plans(run_probe(store))
    assert max(len(str(path)) for path in store.home.rglob("*")) < MAX_PATH


@pytest.mark.parametrize("end", ["cancel", "kill"])
def test_a_build_has_a_low_priority_and_leaves_nothing_when_it_is_ended(own_store, end):
    job = probe(own_store).build(NEW)
    wait_until(lambda: job.progress > 0, 300)
    processes = builders()
    assert {each.nice() for each in processes} == {psutil.BELOW_NORMAL_PRIORITY_CLASS}
    job.cancel() if end == "cancel" else processes[0].kill()
    with pytest.raises(BuildFailed, match="was cancelled" if end == "cancel" else "died with exit code"):
        job.wait()
    assert not any(each.is_running() for each in processes)
    assert not contents_of(own_store) and not list(own_store.home.glob("work/*"))


def test_a_build_waits_for_a_lock_and_ends_with_its_host(own_store):
    request = probe(own_store).request(NEW)
    with own_store.lock(f"build-{request.spec.name}"):
        job = probe(own_store).build(NEW)
        wait_until(lambda: "waiting for another process" in job.stage, 300)
        job.cancel()
        host = subprocess.Popen([sys.executable, "-c", HOST, to_json(request)])
        (build,) = wait_until(builders, 300)
        host.kill()
        build.wait(120)
    own_store.tidy()
    assert not list(own_store.home.glob("work/*"))
    assert probe(own_store).build(NEW).wait().plans


def test_a_file_that_is_open_for_a_moment_is_replaced_and_deleted(own_store):
    def open_for_a_moment():
        threading.Timer(0.5, manifest_path(own_store, engine).open("rb").close).start()

    engine = add_engine(own_store, 512, b"old")
    open_for_a_moment()
    engine = add_engine(own_store, 512, b"new")
    assert own_store.find_intact(engine.name) == engine
    open_for_a_moment()
    own_store.remove(engine.name)
    assert not contents_of(own_store)


def test_a_manifest_that_stays_open_keeps_its_engine_whole(own_store):
    engine = add_engine(own_store, 512, b"plan")
    with manifest_path(own_store, engine).open("rb"), pytest.raises(StoreUnwritable):
        own_store.remove(engine.name)
    assert own_store.find_intact(engine.name) == engine
