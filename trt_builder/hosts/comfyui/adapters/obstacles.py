"""What in ComfyUI changes a network's result in a way that one CUDA graph would miss."""

import types
from pathlib import Path
from typing import Any

from torch import Tensor

from ....core.reasons import Code, Reason
from ....cuda.torch_api import tree_leaves
from ....models.unet.ldm_patches import patch_in_options
from ....runtime.guards.code import OURS
from ....runtime.guards.patches import foreign_origin, patch_on
from ...code import FUNCTIONS, code_of, foreign_origins

KEY = "trt_builder"


def in_patcher(patcher: Any, network: Any) -> Reason | None:
    """Return why a whole image runs in PyTorch. `network` is the one that the loader was given."""
    if type(patcher.model.diffusion_model) is not type(network) or "diffusion_model" in patcher.object_patches:
        return Code.OTHER_NETWORK()
    if patcher.get_wrappers("apply_model", "torch.compile"):
        return Code.COMPILE_NODE()
    if patcher.get_additional_models_with_key("multigpu"):
        return Code.SEVERAL_GPUS()
    return None


def in_host() -> Reason | None:
    """Return why a call runs in PyTorch: a function that the blocks themselves call has been replaced."""
    from comfy.ldm.modules.diffusionmodules import openaimodel

    return _replaced(openaimodel, "checkpoint")


def replaced_between_blocks() -> Reason | None:
    from comfy.ldm.modules.diffusionmodules import openaimodel

    return _replaced(openaimodel, "forward_timestep_embed", "apply_control", "timestep_embedding")


def patch_in_call(
    executor: Any, patcher: Any, control: Any, options: dict[str, Any], conds: dict[str, Any], can_read: Any
) -> Reason | None:
    """Return why the host's Python must run at every step."""
    network = executor.class_obj
    if executor.original != types.MethodType(type(network)._forward, network):
        return Code.METHOD_REPLACED("the network", "forward")
    if injection := next((key for key, items in patcher.injections.items() if items), None):
        return Code.INJECTION(injection)
    if patch := patch_in_options(options, can_read):
        return patch
    if unknown := next(filter(can_read, conds), None):
        return Code.UNKNOWN_ARGUMENT(unknown)
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(control)):
        return Code.CONTROL_NOT_TENSORS()
    return replaced_between_blocks()


def has_foreign_wrappers(patcher: Any, model_options: dict[str, Any]) -> bool:
    """Tell whether another pack's code may run around a call of the network, or in its place."""
    options = model_options["transformer_options"]
    tables = [by_owner for kind in ("wrappers", "callbacks") for by_owner in options.get(kind, {}).values()]
    code = [each for by_owner in tables for owner, some in by_owner.items() if owner != KEY for each in some]
    patched = any(key.startswith("diffusion_model") for key in patcher.object_patches)
    wrapped = "model_function_wrapper" in model_options or patch_on(patcher.model.diffusion_model, "comfy")
    return patched or bool(wrapped) or not all(map(_is_the_hosts, code))


def weights_are_frozen(patcher: Any, model_options: dict[str, Any]) -> bool:
    """Tell whether no hook, and no function in the options, can rewrite weights in place before the image ends."""
    plain = model_options.keys() <= {"transformer_options", "to_load_options"}
    return plain and not patcher.hook_patches and patcher.forced_hooks is None


def sampler_is_the_hosts(guider: Any, sampler: Any, callback: Any) -> bool:
    """Tell whether the code between two steps is all ComfyUI's own."""
    from comfy import samplers

    tables = vars(samplers), getattr(sampler, "extra_options", {})
    code = [each for table in tables for each in table.values() if isinstance(each, FUNCTIONS)]
    code += [each for owner in (guider, sampler, *controls_in(guider.conds)) for each in code_of(owner)]
    origins = foreign_origins(code, ("comfy", "comfy_extras"))
    # ComfyUI loads its own nodes by their paths, and names their modules so.
    extras = Path(samplers.__file__).parents[1] / "comfy_extras"
    previews = callback is None or not foreign_origin(callback, ("latent_preview", *OURS))
    return previews and all(Path(origin).parent == extras for origin in origins)


def controls_in(conds: dict[str, list[dict[str, Any]]]) -> list[Any]:
    """Return each ControlNet once, those that are chained to another included."""
    found: dict[int, Any] = {}
    for cond in (cond for side in conds.values() for cond in side):
        control = cond.get("control")
        while control is not None and id(control) not in found:
            found[id(control)], control = control, getattr(control, "previous_controlnet", None)
    return list(found.values())


def _is_the_hosts(function: Any) -> bool:
    """Tell whether a function is from one of ComfyUI's own nodes, which it loads by their paths."""
    import comfy.model_patcher

    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return (
        Path(file).parent == Path(comfy.model_patcher.__file__).parents[1] / "comfy_extras" and not function.__closure__
    )


def _replaced(module: Any, *names: str) -> Reason | None:
    for name in names:
        if foreign := foreign_origin(getattr(module, name), "comfy"):
            return Code.FUNCTION_REPLACED(foreign, name)
    return None
