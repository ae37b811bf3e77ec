"""The stages of a run, with ComfyUI's own nodes and its own record of progress."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from trt_builder.hosts.comfyui.panel import runs
from trt_builder.hosts.comfyui.prompt_graph import PromptGraph

MODEL, CLIP, VAE, LATENT, IMAGE = ["file", 0], ["file", 1], ["file", 2], ["empty", 0], ["image", 0]
SOURCES = {"file": "CheckpointLoaderSimple", "empty": "EmptyLatentImage", "image": "LoadImage"}


@pytest.mark.parametrize(
    ("kind", "inputs", "stage"),
    [
        ("UNETLoader", {}, "loading"),
        ("LoraLoader", {"model": MODEL, "clip": CLIP}, "loading"),
        ("CLIPTextEncode", {"clip": CLIP}, "encoding"),
        ("VAEEncode", {"pixels": IMAGE, "vae": VAE}, "encoding"),
        ("KSampler", {"model": MODEL, "latent_image": LATENT}, "sampling"),
        ("VAEDecodeTiled", {"samples": LATENT, "vae": VAE}, "decoding"),
        ("LatentUpscale", {"samples": LATENT}, "other"),
        ("SaveImage", {"images": IMAGE}, "other"),
    ],
)
def test_a_node_counts_by_its_types(comfyui_root, kind, inputs, stage):
    from nodes import NODE_CLASS_MAPPINGS

    prompt = {name: {"class_type": each} for name, each in SOURCES.items()}
    prompt["it"] = {"class_type": kind, "inputs": inputs}
    assert runs.stage_of(PromptGraph(prompt, NODE_CLASS_MAPPINGS), "it") == stage


def test_a_run_that_has_ended_keeps_its_stages_and_none_of_its_values(comfyui_root, monkeypatch):
    from comfy_execution import progress
    from comfy_execution.graph import DynamicPrompt

    monkeypatch.setattr(progress.ProgressRegistry, "__init__", progress.ProgressRegistry.__init__)
    monkeypatch.setattr(progress, "global_progress_registry", None)
    queue, ended = SimpleNamespace(currently_running={0: ()}, task_done=lambda: "the host's"), []
    runs.install(SimpleNamespace(prompt_queue=queue), ended.append)
    progress.reset_progress_state("first", DynamicPrompt({"file": {"class_type": SOURCES["file"]}}))
    registry, given = progress.get_progress_state(), weakref.ref(pixels := torch.zeros(1))
    made = {"class_type": "VAEEncode", "inputs": {"pixels": pixels, "vae": VAE}}
    registry.dynprompt.add_ephemeral_node("made", made, "file", "file")
    registry.start_progress("made")
    registry.finish_progress("made")
    del registry, pixels, made
    assert queue.task_done() == "the host's"
    progress.reset_progress_state("all cached", DynamicPrompt({}))
    queue.task_done()
    assert given() is None and ended == [runs.last()] and runs.last().ran_on == {"encoding": ["PyTorch"]}
