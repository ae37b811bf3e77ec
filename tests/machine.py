"""What differs between a run on the GPU and one on the CPU, and what many tests ask."""

import gc
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace

import torch

from trt_builder.models.accuracy import LATENT_LIMIT, LIMIT
from trt_builder.service.jobs import JOBS
from trt_builder.store import Store

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.float16 if ON_GPU else torch.float32
BACKEND = "tensorrt" if ON_GPU else "onnxruntime"
CALL_TOLERANCE = LIMIT if ON_GPU else 1e-4
LATENT_TOLERANCE = LATENT_LIMIT if ON_GPU else 1e-4
VISIBLE = 2 * LATENT_LIMIT
"""A change that no accuracy limit could hide."""


def assert_ran_on_plans(report):
    assert report.engines and report.plan_runs > 0 and not report.pytorch, str(report)


@contextmanager
def no_tensor_left_to_the_collector():
    """One that a reference cycle holds would keep its VRAM for many more blocks."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        left = [tuple(each.shape) for each in gc.garbage if type(each) is torch.Tensor and not each.is_meta]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not left


def finish_builds():
    for job in JOBS.pending(Store.default()):
        job.wait()


def copy_store(source, target):
    shutil.copytree(source.home, target.home, dirs_exist_ok=True)


def rewrite(store, engine, **changes):
    with store.staging() as staging:
        store.publish(replace(engine, written=time.time(), **changes), staging)


def files_in(store):
    return sorted(path.name for path in store.home.rglob("*") if path.is_file() and path.suffix != ".lock")


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def facts_of(report, code):
    """The facts of each reason in a report that has this code."""
    return [fact for reason in report.reasons if reason.code is code for fact in reason.facts]
