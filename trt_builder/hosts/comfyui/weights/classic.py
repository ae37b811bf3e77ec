"""Weights under ComfyUI's classic memory management: on the card or, under partial loading, in RAM."""

from typing import Any

from torch import Tensor

from ....weights.streaming import StreamedWeights

PATCH_LISTS = frozenset(("weight_function", "bias_function"))
PLAIN_SETTINGS = {"comfy_cast_weights": False, **dict.fromkeys(PATCH_LISTS, ())}


class ClassicWeights(StreamedWeights):
    patch_lists, plain_settings = PATCH_LISTS, PLAIN_SETTINGS

    def patched(self, layer: Any) -> dict[str, Tensor]:
        from comfy.ops import cast_bias_weight

        dtypes = {"dtype": layer.weight.dtype, "bias_dtype": getattr(layer.bias, "dtype", None)}
        pair = zip(("weight", "bias"), cast_bias_weight(layer, device=self.device, **dtypes), strict=True)
        return {name: weight for name, weight in pair if weight is not None}


def patches_at_use(layer: Any) -> bool:
    return any(getattr(layer, name, None) for name in PATCH_LISTS)


def rounds_inputs(layer: Any) -> bool | None:
    """See `Host.rounds_inputs`."""
    if getattr(layer, "_full_precision_mm_config", False):
        return False
    scaled = getattr(layer, "layout_type", None) is not None and not layer._full_precision_mm
    return (scaled or type(layer).__qualname__ == "fp8_ops.Linear") or None
