"""The ComfyUI that is running: its store, its queue and its browser."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.host import Host
from ...core.policy import BUILD
from ...store import Manifest, Store, Summary
from .private_api import QUEUE, missing

PACKAGES = ("comfy", "comfy_kitchen", "einops", "spandrel")
_CASTS = (
    "comfy.model_management",
    "comfy.ops.cast_bias_weight",
    "comfy.ops.uncast_bias_weight",
    "comfy.ops.run_every_op",
)

sampling: set[object] = set()
"""A token for each image that is being sampled through a loader."""


def server() -> Any:
    """Return ComfyUI's server, or None when that is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def prompts() -> list[Any]:
    """Return the queue's entries that are running."""
    return list(server().prompt_queue.currently_running.values())


def workflow() -> str:
    """Return the id that the browser has given the workflow that is running. A prompt from a script has none."""
    with suppress(AttributeError, LookupError, TypeError):
        return str(prompts()[0][3]["extra_pnginfo"]["workflow"]["id"])
    return ""


def store() -> Store:
    import folder_paths

    return Store.default(Path(folder_paths.models_dir, "tensorrt"))


def is_for_a_unet(engine: Manifest | Summary) -> bool:
    """Tell whether an engine is for ComfyUI's UNet, or for a transformer in its place."""
    architecture = engine.spec.architecture
    return architecture.host == "comfyui" and not (architecture.is_vae or architecture.is_stage)


def host() -> Host:
    from comfy.model_management import throw_exception_if_processing_interrupted

    from ...graph.options import ATTENTION_OPTION
    from .adapters.attention import ATTENTION_NAMES, attention_under, is_attention, plain_attention, preferred_by
    from .adapters.sparse_attention import without_producers
    from .weights import format_code
    from .weights.allocation_graph import paused
    from .weights.casts import after_error
    from .weights.classic import patches_at_use, rounds_inputs
    from .weights.memory import capturing
    from .wrappers import wrapped_forward

    layer_packages, settings = format_code.adopt()
    return Host(
        PACKAGES,
        _is_busy,
        settings,
        orderer=f"when_no_engine_fits set to {BUILD!r}",
        layer_packages=layer_packages,
        is_patched=format_code.has_lora,
        patches_at_use=patches_at_use,
        wrapped_forward=wrapped_forward,
        rounds_inputs=rounds_inputs,
        attention=attention_under,
        preferred_attention=preferred_by,
        equivalent_keywords=without_producers,
        attention_names=ATTENTION_NAMES,
        is_attention=is_attention,
        exact_options={ATTENTION_OPTION: plain_attention},
        casts=_CASTS,
        names_replacements=True,
        own_memory=paused,
        capturing=capturing,
        raise_if_cancelled=throw_exception_if_processing_interrupted,
        after_error=after_error,
    )


def _is_busy() -> bool:
    return bool(sampling or (server() and not missing(QUEUE) and server().prompt_queue.get_tasks_remaining()))
