"""The ComfyUI that is running: its store, its queue and its browser."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.host import Host
from ...store import Manifest, Store, Summary

STATUS_EVENT = "trt_builder.status"
PACKAGES = ("comfy", "comfy_kitchen", "einops")

statuses: dict[str, str] = {}
"""The last text shown on each node, by node id."""
sampling: set[object] = set()
"""A token for each image that is being sampled through a loader."""


def server() -> Any:
    """None when ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def store() -> Store:
    import folder_paths

    return Store.default(Path(folder_paths.models_dir, "tensorrt"))


def is_for_a_unet(engine: Manifest | Summary) -> bool:
    """Or for a transformer in its place."""
    return engine.spec.architecture.host == "comfyui" and engine.spec.architecture.family != "ldm-vae"


def host() -> Host:
    from comfy.ldm.modules import attention

    name = getattr(attention.optimized_attention, "__name__", "").removeprefix("attention_")
    # Its other attentions either are PyTorch's, which the tuner tries anyway, or save memory at a cost in speed.
    plain = Host(PACKAGES, _is_busy, _alteration, fetch=_fetch, patches_at_use=_has_patches, fp8_inputs=fp8_inputs)
    if name in ("xformers", "sage", "flash"):
        return replace(plain, attention=attention.optimized_attention, settings={"attention": name})
    return plain


def fp8_inputs(layer: Any) -> bool | None:
    if getattr(layer, "_full_precision_mm_config", False):
        return False
    scaled = getattr(layer, "layout_type", None) is not None and not layer._full_precision_mm
    return (scaled or type(layer).__qualname__ == "fp8_ops.Linear") or None


def show(node_id: str | None, text: str) -> None:
    """Put `text` on a node. Any thread may call this."""
    if node_id is not None and statuses.get(node_id) != text:
        statuses[node_id] = text
        if server():
            server().send_sync(STATUS_EVENT, {"node": node_id, "text": text})


def _is_busy() -> bool:
    return bool(sampling or (server() and server().prompt_queue.get_tasks_remaining()))


def _fetch(layer: Any, like: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    from comfy.ops import cast_bias_weight

    weight, bias = cast_bias_weight(layer, like)
    return {"weight": weight, "bias": bias}, {"comfy_cast_weights": False, "weight_function": [], "bias_function": []}


def _alteration(layer: Any) -> bool:
    return bool(getattr(layer, "comfy_cast_weights", False)) or _has_patches(layer)


def _has_patches(layer: Any) -> bool:
    return any(getattr(layer, name, None) for name in ("weight_function", "bias_function"))
