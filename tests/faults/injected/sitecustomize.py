"""Makes a build process go wrong at a chosen moment: TEST_FAULT is "what at when"."""

import builtins
import ctypes
import errno
import os
import signal
import sys
import time
import traceback

WHAT, _, WHEN = os.environ.get("TEST_FAULT", "").partition(" at ")
HOST = os.getppid()  # Once it is dead, the parent is some process that is none of ours.


def go_wrong():
    if WHAT in ("kill the host", "kill both", "kill the host and freeze") and os.getppid() == HOST:
        os.kill(HOST, signal.SIGKILL)
    if WHAT in ("kill", "kill both"):
        os.kill(os.getpid(), signal.SIGKILL)
    if WHAT == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if WHAT == "run out of memory":
        raise MemoryError
    if WHAT == "fill the disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if WHAT == "kill the host and freeze":
        ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock.
    time.sleep(600)


def print_and_watch(*words, real=print, **options):
    real(*words, **options)
    if str(words[:1]).startswith(f'(\'{{"stage": "{WHEN}'):
        go_wrong()


def watch_files(event, arguments):
    if WHEN == "moving the manifest" and event == "os.rename" and "engines" in str(arguments[1]).split(os.sep):
        go_wrong()
    if WHAT == "make nothing" and event == "open":
        assert not {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())} & {
            "export",
            "build_plan",
        }


if WHAT and any(argument.endswith("launch.py") for argument in sys.orig_argv):
    builtins.print = print_and_watch
    sys.addaudithook(watch_files)
