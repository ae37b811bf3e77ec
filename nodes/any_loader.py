from typing import Any

from ..trt_builder.hosts.comfyui.panel.node_states import version
from ..trt_builder.hosts.comfyui.prompt_graph import NETWORKS


class TensorRTLoader:
    DESCRIPTION = "Speeds up any network: a model, a VAE, a text or image encoder, an upscaler. It builds by itself."
    SEARCH_ALIASES = ("accelerate", "speed up", "faster", "text encoder", "clip", "upscale")
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    RETURN_TYPES = ("*",)
    RETURN_NAMES = ("network",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"network": (",".join(NETWORKS), {"tooltip": "One that gets no engine passes through."})},
            "optional": {
                "wait": ("BOOLEAN", {"default": False, "tooltip": "Hold the queue until the engine is built."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **inputs: Any) -> str:
        return version(node_id, inputs)

    def load(self, network: Any, wait: bool = False, node_id: str | None = None) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.adapters.any_network import any_with_engines
        from ..trt_builder.runtime.selection import Preferences

        return (any_with_engines(network, Preferences(wait=wait), node_id),)
