import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from machine import LATENT_TOLERANCE, assert_ran_on_plans, copy_store, files_in, finish_builds, rewrite
from workflow import build, load_checkpoint, loader, node, report, sample

from trt_builder import __version__
from trt_builder.bench.fixtures import comfyui_unets
from trt_builder.core.errors import BadProfile, NoEngineFits
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.headless import PACK
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.hosts.comfyui.switch.prompts import INSERTED
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS


def test_importing_the_pack_loads_nothing_heavy():
    script = (
        "import importlib.util as u, sys; s = u.spec_from_file_location('p', sys.argv[1]);"
        "m = sys.modules['p'] = u.module_from_spec(s); s.loader.exec_module(m);"
        "print(sorted(m.NODE_CLASS_MAPPINGS), {'torch', 'onnx', 'tensorrt_rtx', 'polygraphy'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, PACK / "__init__.py"], text=True)
    shown = ["BuildTRTEngine", "TensorRTLoader", "TensorRTUNetLoader", "TensorRTVAELoader"]
    assert printed.strip() == f"{sorted([*shown, *INSERTED.values()])} set()"


def test_the_registry_metadata_is_valid():
    from comfy_config.config_parser import extract_node_configuration

    config = extract_node_configuration(str(PACK))
    project, required = config.project, (PACK / "requirements.txt").read_text().split()
    assert re.fullmatch(r"[a-z][a-z0-9]*([._-][a-z0-9]+)*", project.name) and "comfy" not in project.name
    assert re.fullmatch(r"\d+\.\d+\.\d+", project.version) and project.version == __version__
    assert config.tool_comfy.display_name and project.description
    assert project.license.text == "MIT" and project.supported_accelerators == ["GPU :: NVIDIA CUDA"]
    assert set(required) <= {re.split("[<>=]", each)[0] for each in project.dependencies}
    # The Registry bans eval, exec and running pip. One module spells pip's commands, and the rest may only print them.
    paths = [path for folder in ("nodes", "trt_builder") for path in (PACK / folder).rglob("*.py")]
    sources = {path: path.read_text("utf-8") for path in paths}
    assert not [path for path, text in sources.items() if re.search(r"(?<![.\w])(eval|exec)\(", text)]
    assert not re.search(r"subprocess|\bos\b", sources.pop(PACK / "trt_builder/core/packages.py"))
    assert not [path for path, text in sources.items() if re.search(r'"pip"|(?<!as_typed\()\bpip\(', text)]


@pytest.mark.parametrize("kind", ["sage", "xformers"])
def test_a_build_does_not_depend_on_the_hosts_attention(model, monkeypatch, kind):
    from comfy.ldm.modules import attention

    before = running.host().settings, build(model)
    monkeypatch.setattr(attention, "optimized_attention", getattr(attention, f"attention_{kind}"))
    assert (running.host().settings, build(model)) == before


def test_when_no_engine_fits(model, shared_store):
    expected = sample(model, width=160)
    with pytest.raises(NoEngineFits, match=r"No engine fits 160x64\. .* covers 48-128 x 48-128"):
        sample(loader(model), width=160)
    patient = loader(model, "use PyTorch")
    assert relative_error(sample(patient, width=160), expected) < LATENT_TOLERANCE
    assert text_of("7").startswith("Ran in PyTorch\nNo engine fits 160x64.") and not JOBS.pending(shared_store)

    eager = loader(model, "build in background")
    for _ in range(2):
        assert relative_error(sample(eager, width=160), expected) < LATENT_TOLERANCE
        assert "is being built in the background" in text_of("7") and len(JOBS.pending(shared_store)) == 1
    finish_builds()
    assert "is ready" in text_of("7")
    for fast in (eager, patient):
        assert relative_error(sample(fast, width=160), expected) < LATENT_TOLERANCE
        assert_ran_on_plans(report(fast))
        assert "% on the engine" in text_of("7") and "Engine sd1-160x64-" in str(report(fast))


def test_auto_picks_for_each_call_and_a_name_is_obeyed(model):
    ranged = build(model)
    returned, static = node("BuildTRTEngine").build(model, width=96, height=96, node_id="5")
    assert returned is model and "is ready" not in text_of("5"), "it did not return at once"
    named_early = loader(model, engine=static)
    finish_builds()
    assert "is ready" in text_of("5")
    assert {ranged, static} < set(node("TensorRTUNetLoader").INPUT_TYPES()["optional"]["engine"][0])
    auto = loader(model)
    for fast, side, engine in [(auto, 64, ranged), (auto, 96, static), (loader(model, engine=ranged), 96, ranged)]:
        sample(fast, width=side, height=side)
        assert list(report(fast).engines) == [engine]
    with pytest.raises(NoEngineFits, match=static):
        sample(named_early)


def test_an_unknown_name_is_refused(model):
    with pytest.raises(NoEngineFits, match="no such engine"):
        loader(model, engine="../../<b>x</b>")


def test_an_engine_from_another_card_is_refused_with_the_reason(model, shared_store, own_store):
    copy_store(shared_store, own_store)
    engine = own_store.find(build(model))
    spec = replace(engine.spec, environment=replace(engine.spec.environment, device="Voodoo 2"))
    rewrite(own_store, engine, spec=spec)
    own_store.remove(engine.name)
    with pytest.raises(NoEngineFits, match="Voodoo 2"):
        loader(model, engine=spec.name)
    with pytest.raises(NoEngineFits, match="Voodoo 2"):
        sample(loader(model))


def test_an_impossible_profile_is_refused_before_any_work(model, own_store):
    with pytest.raises(BadProfile, match="min_width 96 is above width 64"):
        build(model, min_width=96)
    assert not own_store.home.exists()


def test_waiting_shows_progress_and_obeys_cancel(checkpoint_file, own_store, monkeypatch):
    import comfy.model_management as management

    progress, before = [], node("BuildTRTEngine").IS_CHANGED(node_id="5")

    def on_progress(value, total, *args, **kwargs):
        progress.append(value)
        if len(progress) == 1:  # A second timer would cancel the next test's image.
            threading.Timer(0.2, management.interrupt_current_processing).start()

    monkeypatch.setattr("comfy.utils.PROGRESS_BAR_HOOK", on_progress)
    with pytest.raises(management.InterruptProcessingException):
        build(load_checkpoint(checkpoint_file), node_id="5")
    assert progress and "cancelled" in text_of("5") and files_in(own_store) == []
    assert node("BuildTRTEngine").IS_CHANGED(node_id="5") != before, "the same workflow would not try again"


def test_cancel_during_the_first_call_keeps_the_engine(model, monkeypatch):
    import comfy.model_management as management

    from trt_builder.runtime.dispatch import Dispatch

    fast, calls, attention = loader(model), [], Dispatch.attention

    def interrupting(*arguments):
        calls.append(None)
        if len(calls) == 8:  # In the second pass, which on a GPU is the capture.
            raise management.InterruptProcessingException
        return attention(*arguments)

    monkeypatch.setattr(Dispatch, "attention", interrupting)
    with pytest.raises(management.InterruptProcessingException):
        sample(fast)
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))


@pytest.mark.parametrize(
    ("arch", "kind"), [("sd15", "SD15"), ("sd21", "SD20"), ("sdxl", "SDXL"), ("refiner", "SDXLRefiner")]
)
def test_comfyui_detects_each_full_size_checkpoint_of_the_benchmark(arch, kind):
    from comfy.model_detection import model_config_from_unet

    weights = comfyui_unets.empty_unet(comfyui_unets.CONFIGS[arch]).state_dict()
    assert type(model_config_from_unet(weights, "")).__name__ == kind


def test_a_script_that_keeps_the_model_in_a_global_exits_cleanly(model, checkpoint_file, comfyui_root):
    script = Path(__file__).with_name("sampling_script.py")
    done = subprocess.run([sys.executable, script, comfyui_root, checkpoint_file], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("Engine sd1-"), done.stderr
