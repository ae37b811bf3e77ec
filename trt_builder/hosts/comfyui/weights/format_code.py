"""The code that reads packed weights: comfy-kitchen's and ComfyUI-GGUF's. The formats are handed it here."""

import importlib.util
import sys
from typing import Any

from ....core.errors import UnsupportedModel
from ....core.host import Architecture
from ....weights.formats import GGUF, Kitchen, formats_in

_SETTING = "gguf"


def adopt() -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the modules of ComfyUI-GGUF's layers, if it is loaded, and the settings that lead a build to them."""
    importlib.import_module("comfy.ops")
    Kitchen.adopt(sys.modules.get("comfy_kitchen"))
    found = ((name, module) for name, module in list(sys.modules.items()) if name.endswith(".ops"))
    for name, module in found:
        code: Any = sys.modules.get(f"{name.removesuffix('ops')}dequant")
        if hasattr(code, "dequantize_functions") and hasattr(module, "GGMLOps"):
            GGUF.code = code
            return (name, code.__name__), {_SETTING: code.__file__}
    return (), {}


def load(architecture: Architecture, settings: dict[str, str]) -> None:
    """Load the formats' code in a build process, which loads none of the host's packs."""
    adopt()
    if GGUF not in formats_in(architecture):
        return
    if _SETTING not in settings:
        raise UnsupportedModel("An engine for a GGUF file needs ComfyUI-GGUF. Build it in a ComfyUI with that pack.")
    spec: Any = importlib.util.spec_from_file_location("gguf_dequant", settings[_SETTING])
    GGUF.code = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(GGUF.code)


def has_lora(layer: Any) -> bool:
    """Tell whether ComfyUI-GGUF has noted a LoRA on a layer's weight, which it merges at each use."""
    return any(getattr(weight, "patches", None) for weight in layer._parameters.values())
