"""What Windows and its embedded Python do differently, made to happen on any system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from engines import add_engine, contents_of, probe
from test_broken_builds import HOST, NEW

from trt_builder.backends import tensorrt_library
from trt_builder.core.errors import StoreUnwritable
from trt_builder.core.records import to_json
from trt_builder.store import Store, files


def open_elsewhere(monkeypatch, name, times):
    """Each file is refused so often."""
    real, refusals = getattr(os, name), {}

    def refusing(*arguments, **options):
        refusals[arguments] = refusals.get(arguments, 0) + 1
        if refusals[arguments] <= times and not str(arguments[0]).endswith((".lock", ".partial")) and not options:
            raise PermissionError(13, "The file is being used by another process")
        return real(*arguments, **options)

    monkeypatch.setattr(files, "PAUSES", (0.001,) * 3)
    monkeypatch.setattr(os, name, refusing)


def test_files_that_are_open_for_a_moment_are_replaced_and_deleted(own_store, monkeypatch):
    add_engine(own_store, 512, b"old")
    for name in ("replace", "unlink"):
        open_elsewhere(monkeypatch, name, 2)
    engine = add_engine(own_store, 512, b"new")
    assert own_store.find_intact(engine.name) == engine
    own_store.remove(engine.name)
    assert not contents_of(own_store)


def test_a_manifest_that_stays_open_keeps_its_engine_whole(own_store, monkeypatch):
    engine = add_engine(own_store, 512, b"plan")
    open_elsewhere(monkeypatch, "unlink", 99)
    with pytest.raises(StoreUnwritable, match="used by another process"):
        own_store.remove(engine.name)
    assert own_store.find_intact(engine.name) == engine


def test_a_console_that_lacks_the_letters_of_a_path(tmp_path):
    command = [sys.executable, "-m", "trt_builder", "list", "--store", tmp_path / "模型"]
    assert b"\\u6a21" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_a_python_that_ignores_the_environment_builds(store):
    command = [sys.executable, "-I", "-c", HOST, to_json(probe(store).request(NEW))]
    subprocess.run(command, check=True, env=os.environ | {"LC_ALL": "POSIX"})
    assert len(store.engines()) == 3


def test_the_command_runs_by_its_path(store):
    main = Path(files.__file__).parents[1] / "__main__.py"
    listed = subprocess.check_output([sys.executable, "-I", main, "list", "--store", store.home], text=True)
    assert store.names()[0] in listed


def test_quotes_that_set_keeps_are_no_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_BUILDER_HOME", f'"{tmp_path / "my engines"}" ')
    assert Store.default().home == tmp_path / "my engines"


@pytest.mark.parametrize(
    ("python", "typed"), [(r"C:\py\python.exe", r"C:\py\python.exe"), (r"C:\a b\python.exe", r'"C:\a b\python.exe"')]
)
def test_a_remedy_has_quotes_only_where_it_needs_them(monkeypatch, python, typed):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", python)
        command = tensorrt_library.install_command("onnx")
    assert command == f"{typed} -m pip install onnx"
