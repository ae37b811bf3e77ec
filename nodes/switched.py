"""The loaders that the switch puts into a prompt. They take no id, so the cache of results works as without them."""

from typing import Any

from ..trt_builder.hosts.comfyui.switch.prompts import SOURCE
from .loader import TensorRTUNetLoader
from .vae_loader import TensorRTVAELoader


class _Switched:
    DESCRIPTION = "Put in by the switch Speed up every workflow. By hand, use the TensorRT loaders."
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    DEV_ONLY = True
    RETURN_TYPES: tuple[str]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {SOURCE: cls.RETURN_TYPES}}


class SwitchedModel(_Switched):
    RETURN_TYPES = ("MODEL",)

    def load(self, source: Any) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.adapters.obstacles import KEY

        has_the_users_loader = KEY in getattr(source, "attachments", ())
        return (source,) if source is None or has_the_users_loader else TensorRTUNetLoader().load(source)


class SwitchedVAE(_Switched):
    RETURN_TYPES = ("VAE",)

    def load(self, source: Any) -> tuple[Any]:
        has_the_users_loader = hasattr(source, "trt_builder_source")
        return (source,) if source is None or has_the_users_loader else TensorRTVAELoader().load(source)
