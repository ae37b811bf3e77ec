"""What in ComfyUI changes a network's result in a way that an engine would miss. Anything unknown counts."""

import types
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...runtime.patches import foreign_origin

KEY = "trt_builder"

_HARMLESS_OPTIONS = {
    "cond_or_uncond",
    "uuids",
    "sigmas",
    "sample_sigmas",
    "wrappers",
    "callbacks",
    "prefetch_dynamic_vbars",
    # The UNet writes these itself, and overwrites them before it reads them.
    "original_shape",
    "transformer_index",
    "activations_shape",
    "block",
    "block_index",
}
_PATCH_OPTIONS = ("patches", "patches_replace")
_HARMLESS_CONDS = {"crossattn_controlnet"}


def in_patcher(patcher: Any, network: Any) -> str | None:
    """Obstacles that hold for a whole image."""
    if patcher.model.diffusion_model is not network:
        return "A later node has made another copy of the network. Put the loader after that node."
    if patcher.get_wrappers("apply_model", "torch.compile"):
        return "The model is compiled by torch.compile. Remove that node to use engines."
    if patcher.get_additional_models_with_key("multigpu"):
        return "The model is spread over several GPUs."
    if patcher.weight_wrapper_patches:
        return "A node changes the weights at each use."
    if injection := next((key for key, items in patcher.injections.items() if items), None):
        return f"A node injects its own code into the model ({injection})."
    if replaced := next((key for key in patcher.object_patches if key.startswith("diffusion_model")), None):
        return f"A node has replaced {replaced}."
    return None


def in_call(executor: Any, network: Any, control: Any, options: dict[str, Any], conds: dict[str, Any]) -> str | None:
    from comfy.ldm.modules import attention
    from comfy.ldm.modules.diffusionmodules import openaimodel

    if executor.original != types.MethodType(type(network)._forward, network):
        return "A node has replaced the network's forward."
    for key, value in options.items():
        if key in _PATCH_OPTIONS:
            if patched := [name for name, patches in value.items() if patches]:
                return f"The model has patches that engines do not run: {', '.join(patched)}."
        elif key not in _HARMLESS_OPTIONS:
            return f"The model has an option that engines do not know: {key}."
    if unknown := conds.keys() - _HARMLESS_CONDS:
        return f"The conditioning has an input that engines do not know: {min(unknown)}."
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(control)):
        return "The control signal is not made of tensors."
    for module, names in (
        (openaimodel, ("forward_timestep_embed", "apply_control", "timestep_embedding", "checkpoint")),
        (attention, ("optimized_attention",)),
    ):
        for name in names:
            if stranger := foreign_origin(getattr(module, name), "comfy"):
                return f"{stranger} has replaced ComfyUI's {name}."
    return None


def weights_are_steady(patcher: Any, model_options: dict[str, Any]) -> bool:
    """Whether no hook, and no other pack's code, can rewrite weights in place before the image ends."""
    options = model_options["transformer_options"]
    owners = {
        owner for kind in ("wrappers", "callbacks") for by_owner in options.get(kind, {}).values() for owner in by_owner
    }
    plain = owners <= {KEY} and model_options.keys() <= {"transformer_options", "to_load_options"}
    return plain and not patcher.hook_patches and patcher.forced_hooks is None
