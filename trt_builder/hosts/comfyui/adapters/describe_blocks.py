"""What kind of model ComfyUI has loaded, for those that run block by block."""

import json
from dataclasses import replace
from typing import Any

from ....core.errors import NotCovered, UnsupportedModel
from ....core.host import Architecture, Host
from ....core.precisions import DEFAULT_PRECISION
from ....core.reasons import Code
from ....core.records import dtype_name, to_json
from ....core.tree_spec import from_tree_spec, tree_spec
from ....models import FAMILIES
from ....models.traced import TracedFamily
from ....models.transformers import UNKNOWN
from ....runtime.block.binding import storage_of
from ....weights.formats import formats_in
from ..weights.allocation_graph import require_pauses
from ..weights.memory import lender_for


def family_of(architecture: Architecture) -> TracedFamily | None:
    family = FAMILIES[architecture.family]
    return family if isinstance(family, TracedFamily) else None


def describe(patcher: Any, host: Host) -> Architecture:
    require_pauses()
    model = patcher.model
    network, name = getattr(model, "diffusion_model", None), type(getattr(model, "model_config", model)).__name__
    path = f"{type(network).__module__}.{type(network).__qualname__}"
    if not path.startswith("comfy.") or not hasattr(model, "model_config"):
        raise UnsupportedModel(f"This {name} model is not one of ComfyUI's own.")
    arguments = {key: value for key, value in model.model_config.unet_config.items() if key != "dtype"}
    known = (each for each in FAMILIES.values() if isinstance(each, TracedFamily) and each.network == path)
    family = next((each for each in known if each.suits(arguments)), UNKNOWN)
    dtype = dtype_name(patcher.get_model_object("manual_cast_dtype") or model.get_dtype())
    try:
        lender = lender_for(patcher, host, patcher.load_device, dtype)
        storage, tree = (
            storage_of(family.find_blocks(model.diffusion_model), dtype, host, lender),
            tree_spec(arguments, _no_tensor),
        )
    except NotCovered as error:
        raise UnsupportedModel(f"In this {name} model, {error}.") from error
    if not storage:
        raise UnsupportedModel(f"This {name} model has no repeated blocks.")
    scale = [model.latent_format.spacial_downscale_ratio, model.latent_format.temporal_downscale_ratio]
    config = {"network": path, "arguments": tree, "scale": scale, "storage": storage}
    plain = Architecture("comfyui", family.name, family.label or name, dtype, json.loads(to_json(config)))
    narrow = [form.precision.upper() for form in formats_in(plain) if not form.gains_when_widened]
    if dtype == "float32" and patcher.load_device.type == "cuda" and narrow:
        raise UnsupportedModel(
            f"This {name} model computes in float32, and engines multiply {narrow[0]} only with 16 bits."
        )
    return replace(plain, label=" ".join([plain.label, *sorted(map(str.upper, _precisions(plain)))]))


def require_stored_at(precision: str, architecture: Architecture) -> None:
    """Raise unless a transformer's weights are stored at the precision that it is to compute at."""
    if precision != DEFAULT_PRECISION and family_of(architecture) and precision not in _precisions(architecture):
        raise UnsupportedModel(
            f"For {architecture.label}, precision {precision!r} needs weights that are stored so, and these are "
            "not. Load such a checkpoint, or set the weight_dtype of Load Diffusion Model."
        )


def arguments_of(architecture: Architecture) -> dict[str, Any]:
    """Return the arguments of the network's class."""
    return from_tree_spec(architecture.config["arguments"], _no_tensor)


def _precisions(architecture: Architecture) -> set[str]:
    return {form.precision for form in formats_in(architecture)}


def _no_tensor(found: Any) -> Any:
    raise NotCovered(Code.UNKNOWN_OBJECT("a tensor in the configuration"))
