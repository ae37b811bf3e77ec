"""torchao's weights in INT8 and FP8. Those with a scale for the layer or for each row are in our formats."""

from typing import Any

from torch import Tensor

_CLASSES = "Int8Tensor", "Float8Tensor"
# Plans would not apply these to a layer's inputs.
_OF_INPUTS = "act_pre_scale", "act_quant_scale", "act_quant_zero_point"


def is_torchaos(weight: Any) -> bool:
    return type(weight).__name__ in _CLASSES and type(weight).__module__.startswith("torchao.")


def tensors_inside(weight: Any) -> dict[str, Tensor]:
    """Return a weight's codes and scales, or nothing if its product depends on more than those."""
    if weight.ndim != 2 or any(getattr(weight, name, None) is not None for name in _OF_INPUTS):
        return {}
    is_whole = weight.scale.numel() == 1 or weight.scale.shape == (weight.shape[0], 1)
    mapping = getattr(getattr(weight.act_quant_kwargs, "mapping_type", None), "name", None)
    return {"qdata": weight.qdata, "scale": weight.scale} if is_whole and mapping != "ASYMMETRIC" else {}


def rounds_inputs(layer: Any) -> bool | None:
    """See `Host.rounds_inputs`."""
    return layer.weight.act_quant_kwargs is not None if is_torchaos(layer.weight) else None
