"""What a later ComfyUI may bring costs the smallest piece that it touches, and the node names it."""

import os
import runpy
from pathlib import Path

import pytest
from machine import finish_builds
from small_models import FLUX
from workflow import assert_honoured, loader, report

from trt_builder.core.reasons import Code
from trt_builder.graph.block import block_graph

FOLDER = Path(__file__).with_name("next_release")


@pytest.mark.each_comfyui
def test_an_unknown_keyword_and_unknown_operators(own_store, monkeypatch):
    from comfy.ldm.flux import layers

    without = FLUX.sample(model := FLUX.load())
    runpy.run_path(str(FOLDER / "sitecustomize.py"))["update"](layers, monkeypatch.setattr)
    monkeypatch.setattr("comfy.model_management.in_training", True)  # Else the host's fused path may go past them.
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
    for _ in range(2):
        FLUX.sample(fast := loader(model, "build in background"))
        finish_builds()
    assert_honoured(fast, FLUX.sample(fast), FLUX.sample(model), without)
    assert not report(fast).left_out
    (engine,) = own_store.engines()
    parts = {name: part for trace in engine.traces for name, part in block_graph(trace.graph).subgraphs.items()}
    assert any(
        node[0] == "aten.asinh.default" for each in engine.choices if each.plan for node in parts[each.part].nodes
    )
    assert report(fast).eager_work == {
        Code.ATTENTION_ARGUMENT("window"): ["attention"],
        Code.UNKNOWN_OPERATOR("soften"): ["comfy_kitchen.soften"],
    }
