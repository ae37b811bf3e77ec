"""ComfyUI-GGUF, whose layers compute as ComfyUI's do once their weights are unpacked."""

import importlib.util
import sys
from typing import Any

from ...core.errors import UnsupportedModel
from ...weights.formats import GGUF

_SETTING = "gguf"


def adopt() -> tuple[tuple[str, ...], dict[str, str]]:
    """If the pack is loaded: the module of its layers, and the settings that lead a build process to its code."""
    found = ((name, module) for name, module in list(sys.modules.items()) if name.endswith(".ops"))
    for name, module in found:
        code: Any = sys.modules.get(f"{name.removesuffix('ops')}dequant")
        if hasattr(code, "dequantize_functions") and hasattr(module, "GGMLOps"):
            GGUF.code = code
            return (name,), {_SETTING: code.__file__}
    return (), {}


def load(settings: dict[str, str]) -> None:
    """In a build process, which loads none of the host's packs."""
    if _SETTING not in settings:
        raise UnsupportedModel("An engine for a GGUF file needs ComfyUI-GGUF. Build it in a ComfyUI with that pack.")
    spec: Any = importlib.util.spec_from_file_location("gguf_dequant", settings[_SETTING])
    GGUF.code = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(GGUF.code)


def has_lora(layer: Any) -> bool:
    """The pack notes a LoRA on a weight, and merges it each time that it has unpacked that."""
    return any(getattr(weight, "patches", None) for weight in layer._parameters.values())
