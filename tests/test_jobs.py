"""The build process, seen from the host."""

import subprocess
import sys
import threading
from dataclasses import replace

import onnx
import psutil
import pytest
import warm_builds
from machine import DEVICE, copy_store, files_in, wait_until
from unets import RANGED, accelerated, unet

from trt_builder import Profile, backends
from trt_builder.compiler.process.request import Request
from trt_builder.core.errors import BuildFailed
from trt_builder.core.policy import BUILD
from trt_builder.core.profiles import CallShape
from trt_builder.hosts.diffusers.adapter import HOST
from trt_builder.hosts.diffusers.describe import describe
from trt_builder.service.jobs import JOBS
from trt_builder.store import Spec, Store
from trt_builder.store.files import sealed


def submit(store, profile=RANGED, **config):
    architecture = describe(unet())
    architecture = replace(architecture, config=architecture.config | config)
    spec = Spec(architecture, profile, profile.usual_call, backends.environment("auto", DEVICE, architecture.dtype))
    return JOBS.build(Request.of(spec, store, HOST, DEVICE), HOST)


def builders(parent):
    """The build process and its workers, once there are some."""

    def found():
        builds = [child for child in parent.children() if str(warm_builds.LAUNCH) in child.cmdline()]
        return builds and len(workers := builds[0].children(recursive=True)) >= 2 and [builds[0], *workers]

    return wait_until(found)


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, processes)), 30)


@pytest.fixture
def workers(monkeypatch):
    """A build process that starts as it does for users. On a small machine, it would do without workers."""
    monkeypatch.setattr("trt_builder.service.process._start", warm_builds.cold_start)
    monkeypatch.setenv("TRT_BUILDER_WORKERS", "3")


@pytest.fixture(scope="module")
def filled_store(shared_store):
    accelerated()
    return shared_store


def test_the_same_request_builds_once_and_a_new_size_exports_nothing(filled_store, own_store, workers):
    copy_store(filled_store, own_store)
    for path in own_store.home.glob("graphs/*"):
        graph = onnx.load_from_string(path.read_bytes())
        graph.producer_name = "A new export would lack this mark."
        path.write_bytes(sealed(graph.SerializeToString()))
    graphs = {path.name: path.read_bytes() for path in own_store.home.glob("graphs/*")}
    job = submit(own_store, Profile.of(104, 88))
    assert job.is_pending and submit(own_store, Profile.of(104, 88)) is job
    stages = set()
    engine = job.wait(lambda job: stages.add(job.stage))
    assert engine.plans and "building plans" in stages
    again = submit(own_store, Profile.of(104, 88))
    assert again.ended.is_set() and again.engine.written == engine.written
    assert {path.name: path.read_bytes() for path in own_store.home.glob("graphs/*")} == graphs


def test_a_failed_build_names_its_cause_and_leaves_nothing(own_store):
    with pytest.raises(BuildFailed, match="NoSuchBlock"):
        submit(own_store, mid_block_type="NoSuchBlock").wait()
    assert files_in(own_store) == []


def test_a_crashed_build_is_reported(own_store, workers):
    job = submit(own_store)
    processes = builders(psutil.Process())
    processes[0].kill()
    with pytest.raises(BuildFailed, match="died with exit code"):
        job.wait()
    assert_gone(processes)
    assert files_in(own_store) == []


def test_cancelling_leaves_no_process_and_no_file(own_store, workers):
    job = submit(own_store)
    wait_until(lambda: list(own_store.home.glob("work/*/*.onnx")))
    processes = builders(psutil.Process())
    job.cancel()
    assert job.state == "cancelled"
    assert_gone(processes)
    assert files_in(own_store) == []


def test_the_build_dies_with_its_host(own_store, workers):
    script = "import trt_builder, torch; from trt_builder.bench.fixtures.demo_unet import small_unet as make;"
    script += "trt_builder.accelerate(make(torch.device('cpu'), torch.float32))"
    with subprocess.Popen([sys.executable, "-c", script]) as host:
        processes = builders(psutil.Process(host.pid))
        host.kill()
    assert_gone(processes)
    assert files_in(own_store) == []


def test_a_store_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BuildFailed, match=r"cannot be written.*TRT_BUILDER_HOME"):
        submit(Store(tmp_path / "file" / "store")).wait()


def test_asking_for_an_engine_again_resumes_its_tuning(own_store, monkeypatch):
    from engines import probe

    from trt_builder.service import jobs

    target = probe(own_store)
    monkeypatch.setattr(JOBS, "tuning_is_held", True)
    monkeypatch.setattr(jobs, "is_tunable", lambda spec: True)
    target.build(Profile.of(32, 32)).wait()
    JOBS.cancel_all(own_store)
    assert [job.state for job in JOBS.shown(own_store)] == ["cancelled", "done"]
    assert target.build(Profile.of(32, 32)).state == "done"
    assert [(job.task, job.state) for job in JOBS.shown(own_store)] == [("tune", "queued"), ("build", "done")]
    JOBS.cancel_all(own_store)
    again = JOBS.retry(JOBS.shown(own_store)[0])
    assert (again.task, again.state) == ("tune", "queued") and JOBS.retry(again) is again
    JOBS.cancel_all(own_store)
    own_store.remove(again.name)
    assert not JOBS.shown(own_store), "a deleted engine's tuning cannot be tried again"


def test_builds_go_by_the_time_that_they_can_save(own_store, monkeypatch):
    from engines import probe, run_probe

    from trt_builder.service import demand, jobs

    def run_child(job, request):
        started.append(request.spec.call.width)
        may_end.wait()
        raise BuildFailed("Only the order counts.")

    started, may_end, target = [], threading.Event(), probe(own_store)
    monkeypatch.setattr(demand, "_seconds", {})
    monkeypatch.setattr(jobs, "_run_child", run_child)
    run_probe(own_store, 32, BUILD)
    wait_until(lambda: started)
    for side in (40, 48, 56):
        run_probe(own_store, side, BUILD)
    assert all(demand.seconds_for(job.request.spec) > 0 for job in JOBS.of(own_store))
    for side, seconds in ((48, 100), (56, 200)):
        target.note_time(CallShape(2, side, side, 77), seconds)
    target.build(Profile.of(64, 64))
    may_end.set()
    wait_until(lambda: not JOBS.pending(own_store))
    assert list(dict.fromkeys(started)) == [32, 64, 56, 48, 40]
