"""What in ComfyUI changes a network's result in a way that one CUDA graph would miss. Anything unknown counts."""

import types
from typing import Any

from torch import Tensor

from ...cuda.torch_api import tree_leaves
from ...models.unet.ldm_patches import patch_in_options
from ...runtime.guards.patches import foreign_origin

KEY = "trt_builder"

_HARMLESS_CONDS = {"crossattn_controlnet"}


def in_patcher(patcher: Any, network: Any) -> str | None:
    """Why a whole image runs in PyTorch."""
    if patcher.model.diffusion_model is not network or "diffusion_model" in patcher.object_patches:
        return "A later node has made another copy of the network. Put the loader after that node."
    if patcher.get_wrappers("apply_model", "torch.compile"):
        return "The model is compiled by torch.compile. Remove that node to use engines."
    if patcher.get_additional_models_with_key("multigpu"):
        return "The model is spread over several GPUs."
    return None


def in_host() -> str | None:
    """Why a call runs in PyTorch: a function that the blocks themselves call has been replaced."""
    from comfy.ldm.modules.diffusionmodules import openaimodel

    replaced = _replaced(openaimodel, "checkpoint")
    return replaced and f"{replaced}."


def replaced_attention() -> str | None:
    from comfy.ldm.modules import attention

    return _replaced(attention, "optimized_attention")


def replaced_between_blocks() -> str | None:
    from comfy.ldm.modules.diffusionmodules import openaimodel

    return _replaced(openaimodel, "forward_timestep_embed", "apply_control", "timestep_embedding")


def patch_in_call(
    executor: Any, patcher: Any, control: Any, options: dict[str, Any], conds: dict[str, Any]
) -> str | None:
    """Why the host's Python must run at every step, as the end of a sentence."""
    network = executor.class_obj
    if executor.original != types.MethodType(type(network)._forward, network):
        return "a node has replaced the network's forward"
    if injection := next((key for key, items in patcher.injections.items() if items), None):
        return f"a node injects its own code into the model ({injection})"
    if patch := patch_in_options(options):
        return patch
    if unknown := conds.keys() - _HARMLESS_CONDS:
        return f"the conditioning has an input that engines do not know ({min(unknown)})"
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(control)):
        return "the control signal is not made of tensors"
    return replaced_attention() or replaced_between_blocks()


def weights_are_steady(patcher: Any, model_options: dict[str, Any]) -> bool:
    """Whether no hook, and no other pack's code, can rewrite weights in place before the image ends."""
    options = model_options["transformer_options"]
    owners = {
        owner for kind in ("wrappers", "callbacks") for by_owner in options.get(kind, {}).values() for owner in by_owner
    }
    plain = owners <= {KEY} and model_options.keys() <= {"transformer_options", "to_load_options"}
    return plain and not patcher.hook_patches and patcher.forced_hooks is None


def sampler_is_the_hosts(guider: Any, sampler: Any, callback: Any) -> bool:
    """Whether the code between two steps is all ComfyUI's own."""
    code = [type(guider), type(sampler), getattr(sampler, "sampler_function", None)]
    code += map(type, controls_in(guider.conds))
    previews = callback is None or not foreign_origin(callback, "latent_preview")
    return previews and not any(foreign_origin(each, "comfy") for each in code)


def controls_in(conds: dict[str, list[dict[str, Any]]]) -> list[Any]:
    """Each ControlNet once, those that are chained to another included."""
    found: dict[int, Any] = {}
    for cond in (cond for side in conds.values() for cond in side):
        control = cond.get("control")
        while control is not None and id(control) not in found:
            found[id(control)], control = control, getattr(control, "previous_controlnet", None)
    return list(found.values())


def _replaced(module: Any, *names: str) -> str | None:
    for name in names:
        if foreign := foreign_origin(getattr(module, name), "comfy"):
            return f"{foreign} has replaced ComfyUI's {name}"
    return None
