"""Builds that are killed, crash, hang or run out of room. The store is as it was, and its engines run."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from engines import add_engine, contents_of, probe, run_probe
from machine import assert_ran_on_plans, wait_until

from trt_builder import Profile
from trt_builder.backends import tensorrt_library
from trt_builder.core.errors import BuildFailed
from trt_builder.core.records import to_json
from trt_builder.store import files

pytestmark = pytest.mark.skipif(os.name == "nt", reason="These faults are made with signals.")

NEW = Profile.of(40, 40)
STAGES = ["analysing", "building plans", "checking plans", "comparing", "storing", "moving the manifest"]
HOST = """
import json, sys
from trt_builder.service.jobs import JOBS
from trt_builder.compiler.process.request import Request
from trt_builder.core.host import Host
from trt_builder.core.records import from_plain
JOBS.build(from_plain(Request, json.loads(sys.argv[1])), Host("torch")).wait()
"""


@pytest.fixture
def fault(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("injected")), prepend=os.pathsep)
    return lambda text: monkeypatch.setenv("TEST_FAULT", text)


@pytest.fixture
def unharmed(store):
    before = contents_of(store)

    def check(cut_off=False):
        wait_until(lambda: not any(str(store.home) in " ".join(p.info["cmdline"] or ()) for p in processes()), 30)
        now = {path: data for path, data in contents_of(store).items() if not (cut_off and path.parts[0] == "partial")}
        assert now == before and not list(store.home.glob("work/*"))
        assert_ran_on_plans(run_probe(store))

    return check


def processes():
    return psutil.process_iter(["cmdline"])


def build_in_another_host(store, *before):
    command = [*before, sys.executable, "-c", HOST, to_json(probe(store).request(NEW))]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("stage", STAGES)
def test_the_build_is_killed(store, fault, unharmed, stage):
    fault(f"kill at {stage}")
    with pytest.raises(BuildFailed, match="died with exit code -9"):
        probe(store).build(NEW).wait()
    assert bool(list(store.home.glob("partial/*/*.plan"))) == (STAGES.index(stage) > 1)
    unharmed(cut_off=True)


@pytest.mark.parametrize(
    "what",
    ["kill the host at building plans", "kill the host at moving the manifest", "kill both at moving the manifest"],
)
def test_the_host_is_killed_and_the_next_start_cleans_up(store, fault, unharmed, what):
    fault(what)
    assert build_in_another_host(store).returncode == -9
    wait_until(lambda: not any(str(store.home) in " ".join(p.info["cmdline"] or ()) for p in processes()), 30)
    assert len(store.engines()) == 2 and list(store.home.glob("work/*"))
    store.tidy()
    unharmed(cut_off=True)


@pytest.mark.parametrize("what", ["kill the host", pytest.param("kill", marks=pytest.mark.thorough)])
def test_a_build_that_is_cut_off_goes_on_from_its_finished_parts(own_store, fault, what):
    fault(f"{what} at checking plans")
    assert build_in_another_host(own_store).returncode != 0 and not own_store.names()
    own_store.tidy()
    fault("make nothing at all")
    assert probe(own_store).build(NEW).wait().plans and not list(own_store.home.glob("partial/*"))
    assert_ran_on_plans(run_probe(own_store, 40))
    with pytest.raises(BuildFailed):  # The fault does stop a build that has to make something.
        probe(own_store).build(Profile.of(56, 56)).wait()


def test_a_frozen_build_does_not_outlive_its_host(store, fault, unharmed, monkeypatch):
    fault("kill the host and freeze at waiting")
    monkeypatch.setenv("TRT_BUILDER_TIMEOUT", "3")
    with store.lock(f"build-{probe(store).request(NEW).spec.name}"):
        assert build_in_another_host(store).returncode == -9
    store.tidy()
    unharmed()


def test_a_build_that_hangs_is_ended_but_one_that_waits_its_turn_is_not(store, fault, unharmed, monkeypatch):
    monkeypatch.setenv("TRT_BUILDER_TIMEOUT", "3")
    with store.lock(f"build-{probe(store).request(NEW).spec.name}"):
        job = probe(store).build(NEW)
        assert not job.ended.wait(5) and "waiting for another process" in job.stage
        job.cancel()
        fault("hang at waiting")
        with pytest.raises(BuildFailed, match=r"hung for 3 s while waiting.*TRT_BUILDER_TIMEOUT"):
            probe(store).build(NEW).wait()
    unharmed()


@pytest.mark.parametrize(
    ("what", "said"),
    [
        ("crash at building plans", r"(?s)exit code -11\. tensorrt_rtx_cu9 is not for PyTorch's CUDA.* pip install"),
        ("run out of memory at building plans", r"MemoryError.*Close other programs"),
        ("fill the disk at moving the manifest", r"No space left.*Free some disk space"),
    ],
)
def test_the_cause_is_named(store, fault, unharmed, monkeypatch, what, said):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr(tensorrt_library, "installed", lambda: tensorrt_library.RTX)
    monkeypatch.setattr(tensorrt_library, "wheels", lambda: {"tensorrt_rtx_cu9": "1.6.1.120"})
    fault(what)
    with pytest.raises(BuildFailed, match=said):
        probe(store).build(NEW).wait()
    unharmed()


@pytest.mark.parametrize("replacing", [False, True])
def test_the_disk_fills_at_each_write_of_storing(own_store, monkeypatch, replacing):
    add_engine(own_store, 512, b"shared", b"old")
    before, left = contents_of(own_store), [0]

    def limited(real):
        def write(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        return write

    for name in ("move", "write_durably"):
        monkeypatch.setattr(files, name, limited(getattr(files, name)))
    for room in itertools.count():
        left[0] = room
        try:
            engine = add_engine(own_store, 512 if replacing else 768, b"shared", b"new", b"newer")
            break
        except OSError:
            assert contents_of(own_store) == before
    assert room >= 5 and own_store.find_intact(engine.name) == engine


def test_a_read_only_store_lists_and_runs_and_refuses_changes(store, unharmed):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("Root ignores permissions.")
    bound = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    name, paths = store.names()[0], [store.home, *store.home.rglob("*")]
    script = "import sys, engines; from trt_builder.store import Store; print(engines.run_probe(Store.default()))"

    def python(*arguments):
        tests = Path(__file__).parents[1]
        return subprocess.run([*bound, sys.executable, *arguments], capture_output=True, text=True, cwd=tests)

    try:
        for path in paths:
            path.chmod(0o555)
        assert name in python("-m", "trt_builder", "list").stdout
        assert f"Engine {name}: 1 call" in python("-c", script).stdout
        for done in (python("-m", "trt_builder", "remove", name), build_in_another_host(store, *bound)):
            assert done.returncode == 1 and "cannot be written (Permission denied)" in done.stderr
    finally:
        for path in paths:
            path.chmod(0o755)
    unharmed()
