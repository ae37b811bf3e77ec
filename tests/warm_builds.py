"""Build processes that are forked with their libraries loaded, which is most of a small build's time on the CPU."""

import multiprocessing
import os
import runpy
import sys
from multiprocessing import forkserver, reduction
from unittest import mock

from trt_builder.service import process

LAUNCH = process.LAUNCH
AT_START = os.environ.get("PYTHONPATH")
cold_start = process._start


def start(order, errors):
    """In place of `process._start`. A test that injects a sitecustomize needs a new interpreter."""
    return Forked(order, errors) if os.environ.get("PYTHONPATH") == AT_START else cold_start(order, errors)


class Forked:
    """As much of `Popen` as a build uses."""

    def __init__(self, order, errors):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm_libraries"])
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # The server does not inherit our path.
            forkserver.ensure_running()
        (its_input, orders), (answers, its_output) = os.pipe(), os.pipe()
        streams = [Stream(number) for number in (its_input, its_output, errors.fileno())]
        self._process = context.Process(target=_build, args=(order, process._environment(), streams))
        self._process.start()
        os.close(its_input)
        os.close(its_output)
        self.pid, self.kill = self._process.pid, self._process.kill
        self.stdin, self.stdout = os.fdopen(orders, "wb"), os.fdopen(answers, "rb")

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)


class Stream:
    """A file descriptor, which arrives in the other process as its number there."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _detach, (reduction.DupFd(self.number),)


def _detach(duplicate):
    return duplicate.detach()


def _build(order, environment, streams):
    for standard, stream in enumerate(streams):
        os.dup2(stream, standard)
        os.close(stream)
    sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    for name in [name for name in sys.modules if name.partition(".")[0] == "trt_builder"]:
        del sys.modules[name]
    sys.argv = [str(LAUNCH), str(order)]
    runpy.run_path(str(LAUNCH), run_name="__main__")
