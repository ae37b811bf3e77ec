from typing import Any

from ..trt_builder.core.policy import BUILD, USE_PYTORCH
from ..trt_builder.hosts.comfyui.panel.node_states import version


class TensorRTVAELoader:
    DESCRIPTION = "Speeds up decoding and encoding. It builds its own engines in the background."
    SEARCH_ALIASES = ("accelerate", "speed", "faster decode")
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE", {"tooltip": "One that gets no engine passes through."})},
            "optional": {
                "when_no_engine_fits": (
                    [BUILD, USE_PYTORCH],
                    {"default": BUILD, "tooltip": "While an engine is built in the background, PyTorch runs."},
                ),
                "wait": ("BOOLEAN", {"default": False, "tooltip": "Hold the queue until the engine is built."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **inputs: Any) -> str:
        return version(node_id, inputs)

    def load(
        self, vae: Any, when_no_engine_fits: str = BUILD, wait: bool = False, node_id: str | None = None
    ) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.adapters.vae import vae_with_engines
        from ..trt_builder.runtime.selection import Preferences

        return (vae_with_engines(vae, Preferences(when_no_engine_fits=when_no_engine_fits, wait=wait), node_id),)
