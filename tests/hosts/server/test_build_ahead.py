"""`trt-builder build workflow.json`, in the real ComfyUI."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from comfy_server import PACK_FILES, PACK_NAME, nodes, serve, workflow
from machine import ON_GPU
from workflow import write_small

from trt_builder import cli
from trt_builder.core.errors import TRTBuilderError
from trt_builder.hosts.comfyui.ahead.workflows import read_request
from trt_builder.hosts.comfyui.headless import PACK
from trt_builder.store import Store, automatic

DEVICE = [] if ON_GPU else ["--cpu"]


@pytest.fixture(scope="module")
def checkpoint(comfyui_root, tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("ahead") / "small.safetensors")


@pytest.fixture(scope="module")
def base(checkpoint):
    for folder in ("models/checkpoints", f"custom_nodes/{PACK_NAME}"):
        (base := checkpoint.parent / "base ü").joinpath(folder).mkdir(parents=True)
    shutil.copy(checkpoint, base / "models" / "checkpoints")
    shutil.copy(Path(__file__).with_name("latent_nodes.py"), base / "custom_nodes")
    for name in PACK_FILES:
        (base / "custom_nodes" / PACK_NAME / name).symlink_to(PACK / name)
    return base


@pytest.fixture
def build(comfyui_root, base, tmp_path):
    def run(*workflows, options=(), flags=("--base-directory", base, "--disable-api-nodes", *DEVICE)):
        files = [tmp_path / f"{at}.json" for at in range(len(workflows))]
        for file, each in zip(files, workflows, strict=True):
            file.write_text(json.dumps(each))
        command = [sys.executable, PACK / "trt_builder" / "__main__.py", "build", *files, "--comfyui", comfyui_root]
        environment = {name: value for name, value in os.environ.items() if name != "TRT_BUILDER_HOME"}
        return subprocess.run([*command, *options, "--", *flags], capture_output=True, text=True, env=environment)

    return run


def test_a_new_server_runs_its_first_image_on_engines(comfyui_root, checkpoint, base, build, monkeypatch):
    saving = nodes(save=("SaveLatent", {"samples": ["sampler", 0], "filename_prefix": "saved"}))
    (base / "temp").mkdir()
    (base / "temp" / "of a running server").touch()
    done = build(workflow() | saving, workflow() | saving, options=["--json"])
    assert done.returncode == 0, done.stderr
    result, store = json.loads(done.stdout), Store(base / "models" / "tensorrt")
    (name,), ((first,), (second,)) = store.names(), result["workflows"].values()
    assert first == second and first["node"] == "sampler" and first["on_engines"] and list(first["engines"]) == [name]
    assert result["starts"] == 2 and not result["switch_is_on"] and "100%" in done.stderr
    assert not automatic.mark_of(store, name).exists() and not list(base.glob("output/*"))
    assert (base / "temp" / "of a running server").exists()
    monkeypatch.setenv("TRT_BUILDER_ALWAYS", "1")
    with serve(comfyui_root, base, checkpoint, with_pack=True) as server:
        server.run(workflow(seed=2))
        status = server.ask("/trt_builder/status")
        assert status["last_run"]["ran_on"] == {"sampling": ["engine"]} and not status["jobs"]


def test_a_stage_that_cannot_go_on_an_engine_is_told(build):
    with_pixels = workflow() | nodes(
        vae=("VAELoader", {"vae_name": "pixel_space"}),
        image=("EmptyImage", {"width": 16, "height": 16, "batch_size": 1, "color": 0}),
        encode=("VAEEncode", {"pixels": ["image", 0], "vae": ["vae", 0]}),
        encoded=("ShowLatent", {"latent": ["encode", 0]}),
    )
    done = build(with_pixels)
    assert done.returncode == 1 and "VAE, at node vae (VAELoader): in PyTorch." in done.stdout, done.stderr
    assert "(KSampler): on sd1-64x64" in done.stdout and "--allow-pytorch" in done.stdout


@pytest.mark.parametrize(
    ("stages", "allowed", "is_ready"),
    [
        ("engine slower", False, True),
        ("engine cannot", False, False),
        ("engine cannot", True, True),
        ("slower cannot", True, False),
        ("", True, False),
    ],
)
def test_the_exit_code(comfyui_root, tmp_path, monkeypatch, capsys, stages, allowed, is_ready):
    row = {"node": "1", "class_type": "A", "network": "B", "engines": {}, "notes": []}
    rows = [row | {"on_engines": x == "engine", "gains_nothing": x == "slower"} for x in stages.split()]
    result = {"workflows": {"a.json": rows}, "store": "", "switch_is_on": False}
    monkeypatch.setattr("trt_builder.cli.ahead.build_ahead", lambda *_: result)
    (tmp_path / "a.json").write_text(json.dumps(workflow()))
    code = cli.main(["build", str(tmp_path / "a.json"), "--comfyui", str(comfyui_root), *["--allow-pytorch"] * allowed])
    said = capsys.readouterr().out
    assert (code == 0) == is_ready == ("TRT_BUILDER_ALWAYS=1" in said)
    assert ("gains nothing" in said) == ("slower" in stages)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        (nodes(checkpoint=("CheckpointLoaderSimple", {"ckpt_name": "absent"})), [], "Node checkpoint .* 'absent'"),
        (nodes(empty=("OfAnotherPack", {})), [], "refuses 0.json.*OfAnotherPack"),
        (nodes(positive=("CLIPTextEncode", {"clip": ["checkpoint", 1], "text": ""})), [], "failed in node positive"),
        ({}, ["--disable-all-custom-nodes"], "has not loaded TRT Builder"),
        ({}, ["--no-such-flag"], "(?s)unrecognized arguments: --no-such-flag.*exit code"),
    ],
)
def test_what_comfyui_refuses_is_named(build, base, changes, flags, said):
    done = build(workflow() | changes, flags=["--base-directory", base, *DEVICE, *flags])
    assert done.returncode == 1 and re.search(said, done.stderr) and "Traceback" not in done.stderr, done.stderr


@pytest.mark.skipif(ON_GPU, reason="There is a card.")
def test_without_a_card_nothing_is_built_unless_the_cpu_is_named(comfyui_root, checkpoint, build, tmp_path):
    command = [sys.executable, "-m", "trt_builder", "build", checkpoint, "--comfyui", comfyui_root, "--store", tmp_path]
    for done in (build(workflow(), flags=()), subprocess.run(command, capture_output=True, text=True)):
        assert done.returncode == 1 and "would serve only the CPU" in done.stderr
    assert not Store(tmp_path).names()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("as_a_request", [False, True])
def test_a_workflow_as_people_save_it(tmp_path, encoding, as_a_request):
    prompt = workflow() | nodes(text=("CLIPTextEncode", {"text": "Küste 海"}))
    given = {"prompt": prompt, "client_id": "mine"} if as_a_request else prompt
    (tmp_path / "a.json").write_text(json.dumps(given, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert read_request(tmp_path / "a.json") == {"prompt": prompt}


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (next(PACK.glob("workflows/*.json")).read_bytes(), r"editor's format.*Export \(API\)"),
        (b'{"_class_name": "UNet2DConditionModel"}', "neither a workflow"),
        (b"[]", "neither a workflow"),
        (b'{"1": {"class_type": "A"},\n}', "line [12] column"),
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "saved web page"),
        ('{"1": "Küste"}'.encode("cp1252"), "not in UTF-8"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_workflow_in_api_format(tmp_path, data, said):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(TRTBuilderError, match=said):
        read_request(tmp_path / "a.json")
