"""What kind of model ComfyUI has loaded, for those that run block by block."""

import json
from typing import Any

from ...core.errors import NotCovered, UnsupportedModel
from ...core.host import Architecture
from ...core.records import to_json
from ...core.tree_spec import from_tree_spec, tree_spec
from ...models import FAMILIES
from ...models.transformer import unknown
from ...models.transformer.blockwise import BlockwiseFamily
from ...models.transformer.replica import FP8_DTYPES, Storage, stored_weights
from ..config import DTYPES, dtype_name
from .resident import is_dynamic
from .running import fp8_inputs


def family_of(architecture: Architecture) -> BlockwiseFamily | None:
    family = FAMILIES[architecture.family]
    return family if isinstance(family, BlockwiseFamily) else None


def describe(patcher: Any) -> Architecture:
    model = patcher.model
    network, name = getattr(model, "diffusion_model", None), type(getattr(model, "model_config", model)).__name__
    path = f"{type(network).__module__}.{type(network).__qualname__}"
    if not path.startswith("comfy.") or not hasattr(model, "model_config"):
        raise UnsupportedModel(f"This {name} model is not one of ComfyUI's own. Connect it to the sampler directly.")
    arguments = {key: value for key, value in model.model_config.unet_config.items() if key != "dtype"}
    known = (each for each in FAMILIES.values() if isinstance(each, BlockwiseFamily) and each.network == path)
    family = next((each for each in known if each.suits(arguments)), unknown.FAMILY)
    dtype = dtype_name(patcher.get_model_object("manual_cast_dtype") or model.get_dtype())
    try:
        storage, tree = _storage(patcher, family, dtype), tree_spec(arguments, _no_tensor)
    except NotCovered as error:
        raise UnsupportedModel(f"In this {name} model, {error}. Load a checkpoint in 16 bits or in FP8.") from error
    if not storage:
        raise UnsupportedModel(f"This {name} model has no repeated blocks. Connect it to the sampler directly.")
    latent, (side, span) = model.latent_format, family.scale(arguments)
    scale = [getattr(latent, "spacial_downscale_ratio", side), getattr(latent, "temporal_downscale_ratio", span)]
    config = {"network": path, "arguments": tree, "scale": scale, "storage": storage}
    label = (family.label or name) + " FP8" * _has_fp8(config)
    return Architecture("comfyui", family.name, label, dtype, json.loads(to_json(config)))


def require_fp8_weights(architecture: Architecture) -> None:
    if not _has_fp8(architecture.config):
        raise UnsupportedModel(
            f"For {architecture.label}, precision 'fp8' computes with weights that are stored in FP8, and these are "
            "not. Load an FP8 checkpoint, or set the weight_dtype of Load Diffusion Model to fp8_e4m3fn."
        )


def streaming_bytes(network: Any, family: BlockwiseFamily) -> int:
    """Two blocks may be on their way to the card at once."""
    blocks = family.find_blocks(network).values()
    return 2 * max((sum(w.nbytes for w in stored_weights(block).values()) for block in blocks), default=0)


def arguments_of(architecture: Architecture) -> dict[str, Any]:
    """Of the network's class."""
    return from_tree_spec(architecture.config["arguments"], _no_tensor)


def _storage(patcher: Any, family: BlockwiseFamily, dtype: str) -> list[dict[str, Any]]:
    """Each way in which blocks are stored, with the paths of those blocks."""
    entries: dict[str, dict[str, Any]] = {}
    for path, block in family.find_blocks(patcher.model.diffusion_model).items():
        _refuse_unreadable(block)
        storage = Storage.of(block, dtype, fp8_inputs, _once_loaded(patcher, block))
        if unusual := {dtype, *storage.dtypes.values()} - {*DTYPES, *FP8_DTYPES, "int64", "int32", "bool"}:
            raise NotCovered(f"weights are in {min(unusual)}, which plans cannot read")
        entries.setdefault(to_json(storage), vars(storage) | {"blocks": []})["blocks"].append(path)
    return list(entries.values())


def _once_loaded(patcher: Any, block: Any) -> dict[str, str]:
    """Under dynamic VRAM, weights have the file's dtype, and the model's is noted beside them."""
    if not is_dynamic(patcher):
        return {}
    return {
        f"{path}.{name}".lstrip("."): dtype_name(noted)
        for path, layer in block.named_modules()
        for name, weight in layer._parameters.items()
        if weight is not None and (noted := getattr(layer, f"{name}_comfy_model_dtype", None))
    }


def _refuse_unreadable(block: Any) -> None:
    for layer in block.modules():
        if (form := getattr(layer, "quant_format", None)) not in (None, *FP8_DTYPES):
            raise NotCovered(f"weights are quantised as {form}, which plans cannot read")
        if getattr(layer, "pre_quant_scale", None) is not None:
            raise NotCovered("layers are smoothed as in AWQ, which plans do not do")


def _has_fp8(config: dict[str, Any]) -> bool:
    return any(own in FP8_DTYPES for entry in config["storage"] for own in entry["dtypes"].values())


def _no_tensor(found: Any) -> Any:
    raise NotCovered("the configuration holds a tensor")
