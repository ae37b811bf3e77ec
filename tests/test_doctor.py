"""The check of the set-up, on machines that are made to look broken."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engines import HOST, PROBE
from machine import BACKEND, ON_GPU

from trt_builder import Profile, backends
from trt_builder.backends import tensorrt_library
from trt_builder.cli import main
from trt_builder.core.errors import BackendUnavailable
from trt_builder.core.reasons import Code
from trt_builder.runtime import selection
from trt_builder.runtime.dispatch import Tally
from trt_builder.runtime.executor import Outcome
from trt_builder.runtime.report import Report
from trt_builder.service import doctor
from trt_builder.service.jobs import JOBS
from trt_builder.service.orders import Target, rebuild
from trt_builder.store import Manifest, Store

RTX = "tensorrt_rtx_cu13"
CARD = torch.device("cuda", 0)


def pretend(monkeypatch, cuda="13.0", driver="580.65", capability=(8, 9), wheels=None):
    card = SimpleNamespace(name="Some Card", major=capability[0], minor=capability[1], total_memory=1 << 33)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: card)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr(doctor, "_driver", lambda: driver)
    monkeypatch.setattr(tensorrt_library, "installed", lambda: tensorrt_library.RTX)
    monkeypatch.setattr(tensorrt_library, "wheels", lambda: wheels or {RTX: "1.6"})
    monkeypatch.setattr(
        tensorrt_library, "library", lambda: SimpleNamespace(__name__="tensorrt_rtx", __version__="1.6")
    )


def test_it_builds_and_leaves_the_store_alone(own_store, capsys):
    code = main(["doctor", "--json"])
    findings = {each["subject"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert findings["A small build"]["ok"] and f"plans on {BACKEND}" in findings["A small build"]["text"]
    assert findings["Triton"]["ok"] and "has compiled and launched a kernel" in findings["Triton"]["text"]
    assert findings["Card"]["ok"] == ON_GPU and code == int(not ON_GPU) and not own_store.home.exists()


@pytest.mark.parametrize(
    ("machine", "device", "said"),
    [
        ({"driver": None}, "cpu", "No NVIDIA driver answers"),
        ({"cuda": None}, "cpu", "torchaudio --index-url https://download.pytorch.org/whl/cu130"),
        ({"driver": "552.22"}, "cpu", "Install 580 or later"),
        ({"driver": "528.02", "cuda": "12.1"}, "cuda", "Install 535 or later"),
        ({"capability": (6, 1)}, "cuda", "needs an RTX 20 or later"),
    ],
)
def test_a_card_that_cannot_be_used(monkeypatch, machine, device, said):
    pretend(monkeypatch, **machine)
    finding = doctor._card(torch.device(device))
    assert not finding.ok and said in finding.text


@pytest.mark.parametrize(
    ("wheels", "said"),
    [
        ({"tensorrt_rtx_cu12": "1.6"}, "tensorrt_rtx_cu12 is not for PyTorch's CUDA 13"),
        ({RTX: "1.6", f"{RTX}_libs": "1.7"}, "different releases (1.6, 1.7)"),
    ],
)
def test_wheels_that_conflict_come_with_the_command(monkeypatch, wheels, said):
    pretend(monkeypatch, wheels=wheels)
    finding = doctor._tensorrt(torch.device("cpu"))
    assert not finding.ok and said in finding.text
    assert f"uninstall -y {' '.join(wheels)}\n" in finding.text and finding.text.endswith("rtx-cu13==1.6.1.120")


def test_another_packs_tensorrt_is_named_and_left(monkeypatch):
    pretend(monkeypatch, wheels={RTX: "1.6", "tensorrt-cu12": "10.4"})
    finding = doctor._tensorrt(torch.device("cpu"))
    assert finding.ok and "not used: tensorrt-cu12" in finding.text


def test_a_store_without_room_or_access(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "cannot be written" in doctor._disk(Store(tmp_path / "file" / "store")).text
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 20))
    finding = doctor._disk(Store(tmp_path))
    assert not finding.ok and "TRT_BUILDER_HOME" in finding.text


@pytest.mark.parametrize(("capability", "dtype"), [((6, 1), "float16"), ((7, 5), "bfloat16")])
def test_auto_passes_over_tensorrt_on_a_card_that_it_does_not_take(monkeypatch, capability, dtype):
    pretend(monkeypatch, capability=capability)
    assert backends.environment("auto", CARD, dtype).backend == "torch"
    with pytest.raises(BackendUnavailable, match="needs compute capability"):
        backends.environment("tensorrt", CARD, dtype)


def test_an_engine_that_records_no_cuda_suits_any(monkeypatch):
    pretend(monkeypatch)
    here = backends.environment("auto", CARD, "float16")
    suits = [replace(here, cuda=cuda).suits(here) for cuda in ("", "13", "12")]
    assert here.backend == "tensorrt" and suits == [True, True, False]


@pytest.fixture
def hopper(monkeypatch):
    pretend(monkeypatch, capability=(9, 0))
    monkeypatch.delenv("TRT_BUILDER_TRUST_HOPPER")


def test_on_hopper_tensorrt_rtx_runs_only_on_request(hopper, own_store, monkeypatch):
    target, profile = Target(PROBE, HOST, CARD, own_store), Profile.of(32, 32)
    requests = target.request(profile), target.request(profile, "tensorrt"), target.request(profile, whole_blocks=True)
    assert [each.spec.environment.backend for each in requests] == ["torch", "tensorrt", "tensorrt"]
    finding = doctor._card(CARD)
    assert finding.ok and backends.HOPPER_FAULT in finding.text
    monkeypatch.setenv("TRT_BUILDER_TRUST_HOPPER", "1")
    assert target.request(profile).spec.environment.backend == "tensorrt"


def test_on_hopper_classic_tensorrt_is_taken(hopper, monkeypatch):
    monkeypatch.setattr(tensorrt_library, "library", lambda: SimpleNamespace(__name__="tensorrt", __version__="10.9"))
    assert backends.environment("auto", CARD, "float16").backend == "tensorrt"


def stored(target, backend):
    spec = target.request(Profile.of(32, 32), backend).spec
    with target.store.staging() as staging:
        target.store.publish(Manifest(spec, (), (), 0.001, 1.0), staging)
    return target.store.open(spec.name)


@pytest.fixture
def ordered(monkeypatch):
    """The backends of the builds that are ordered. None is run."""
    found = []

    def build(request, host):
        found.append(request.spec.environment.backend)
        return SimpleNamespace(name=request.spec.name, is_pending=True)

    monkeypatch.setattr(JOBS, "build", build)
    return found


def test_on_hopper_auto_passes_over_a_tensorrt_engine_and_orders_another(hopper, own_store, ordered, monkeypatch):
    target, tuned = Target(PROBE, HOST, CARD, own_store), []
    spec = stored(target, "tensorrt").spec
    monkeypatch.setattr(Target, "tune_if_needed", lambda target, engine: tuned.append(engine))
    monkeypatch.setattr(Target, "being_built", lambda target: [spec])
    for policy, builds in (("use PyTorch", []), ("build in background", ["torch"])):
        selector = selection.EngineSelector(target, selection.Preferences(when_no_engine_fits=policy))
        assert Code.ENGINE_UNUSABLE in selector.choose(spec.call).codes
        assert ordered == builds and selector.likely_engine() is None and not tuned
    sound, selector = stored(target, "torch"), selection.EngineSelector(target, selection.Preferences())
    assert selector.choose(spec.call) == selector.likely_engine() == sound


def test_on_hopper_a_tensorrt_engine_that_is_asked_for_runs_and_warns(hopper, own_store):
    target = Target(PROBE, HOST, CARD, own_store)
    engine, _ = stored(target, "tensorrt"), stored(target, "torch")
    for preferences in (selection.Preferences(engine.name), selection.Preferences(backend="tensorrt")):
        selector = selection.EngineSelector(target, preferences)
        assert selector.choose(engine.spec.call) == selector.likely_engine() == engine
    for tactic, warnings in (("tensorrt", 1), ("inductor", 0)):
        report = Report()
        report.add(engine, Outcome(tally=Tally(Counter([tactic]))), whole=True)
        assert str(report).count(backends.HOPPER_FAULT) == warnings


def test_on_hopper_a_rebuild_stays_on_tensorrt_only_if_it_was_built_there(hopper, own_store, ordered, monkeypatch):
    target = Target(PROBE, HOST, CARD, own_store)
    own = stored(target, "tensorrt")
    pretend(monkeypatch)
    from_another_card = stored(target, "auto")
    pretend(monkeypatch, capability=(9, 0))
    for engine in (own, from_another_card):
        rebuild(own_store, engine.name, PROBE.host, HOST, CARD)
    assert ordered == ["tensorrt", "torch"]
