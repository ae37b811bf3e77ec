from typing import Any

from ..trt_builder.core.policy import BUILD, USE_PYTORCH


class TensorRTVAELoader:
    DESCRIPTION = "Decodes and encodes on engines, which it builds by itself for each size that it meets."
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE",)},
            "optional": {
                "when_no_engine_fits": (
                    [BUILD, USE_PYTORCH],
                    {"default": BUILD, "tooltip": "While an engine is built in the background, PyTorch runs."},
                ),
                "wait": ("BOOLEAN", {"default": False, "tooltip": "Hold the queue until the engine is built."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    def load(
        self, vae: Any, when_no_engine_fits: str = BUILD, wait: bool = False, node_id: str | None = None
    ) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.vae import vae_with_engines
        from ..trt_builder.runtime.choice import Preferences

        return (vae_with_engines(vae, Preferences(when_no_engine_fits=when_no_engine_fits), wait, node_id),)
