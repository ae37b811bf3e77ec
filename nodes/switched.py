"""The loaders that the switch puts into a prompt. They take no id, so the cache of results works as without them."""

from typing import Any

from ..trt_builder.hosts.comfyui.switch.prompts import INSERTED, SOURCE
from .any_loader import TensorRTLoader


class _Switched:
    DESCRIPTION = "Put in by the switch Speed up every workflow. By hand, use the TensorRT loaders."
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    DEV_ONLY = True
    RETURN_TYPES: tuple[str]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {SOURCE: cls.RETURN_TYPES}}

    def load(self, source: Any) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.adapters.any_network import has_a_loader

        return (source,) if source is None or has_a_loader(source) else TensorRTLoader().load(source)


SWITCHED = {name: type(name, (_Switched,), {"RETURN_TYPES": (kind,)}) for kind, name in INSERTED.items()}
