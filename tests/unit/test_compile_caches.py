"""Inductor's and Triton's files for an engine lie in the store, within a bound."""

import os
from pathlib import Path

from engines import add_engine

from trt_builder.store import compile_caches


def filled(store, name, size=100):
    (folder := compile_caches.folder_of(store.home, name) / "triton").mkdir(parents=True)
    (folder / "kernel.cubin").write_bytes(bytes(size))
    return folder.parent


def test_a_cache_goes_with_its_engine(own_store):
    first, second = (add_engine(own_store, side, b"plan") for side in (64, 128))
    gone, kept = (filled(own_store, engine.name) for engine in (first, second))
    own_store.remove(first.name)
    assert not gone.exists() and kept.exists()


def test_that_of_a_build_stays_while_it_runs_and_goes_if_it_fails(own_store):
    folder = filled(own_store, "unfinished")
    with own_store.lock("build-unfinished"):
        own_store.tidy()
        assert folder.exists()
    own_store.tidy()
    assert not folder.exists()


def test_one_that_outgrows_the_bound_is_emptied(own_store, monkeypatch):
    folder = filled(own_store, "engine")
    assert compile_caches.bounded_size(folder) == 100
    monkeypatch.setattr(compile_caches, "MAX_BYTES", 99)
    assert compile_caches.bounded_size(folder) == 0 and not folder.exists()


def test_the_hosts_own_folders_are_left_as_they_were(own_store, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "the host's")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with compile_caches.caching_in(folder := compile_caches.folder_of(own_store.home, "engine"), "cuda:0"):
        assert os.environ["TRITON_CACHE_DIR"] == str(folder / "triton")
    assert os.environ["TRITON_CACHE_DIR"] == "the host's" and "TORCHINDUCTOR_CACHE_DIR" not in os.environ


def test_a_store_that_cannot_be_written_still_gives_what_it_has_cached(own_store, monkeypatch):
    (kernel := compile_caches.folder_of(own_store.home, "engine") / "triton" / "kernel").parent.mkdir(parents=True)
    kernel.write_text("compiled")
    kernel.parent.chmod(0o555)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with compile_caches.caching_in(kernel.parents[1], "cuda:0"):
        used = Path(os.environ["TRITON_CACHE_DIR"])
    assert (used / "kernel").read_text() == "compiled" and used.stat().st_mode & 0o200
    assert own_store.home not in used.parents
