from typing import Any

from ..trt_builder.core.policy import BUILD, POLICIES
from ..trt_builder.core.precisions import DEFAULT_PRECISION, PRECISIONS
from ..trt_builder.hosts.comfyui import running
from ..trt_builder.hosts.comfyui.panel.node_states import version

AUTO = "auto"
PRECISION = (
    list(PRECISIONS),
    {"default": DEFAULT_PRECISION, "tooltip": "8 bits are faster, but change images in detail."},
)


class TensorRTUNetLoader:
    DESCRIPTION = "Speeds up any diffusion model. It builds its own engine in the background, and says what it gains."
    SEARCH_ALIASES = ("accelerate", "speed", "speed up", "faster", "diffusion model", "transformer", "compile")
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = [engine.name for engine in running.store().summaries()[0] if running.is_for_a_unet(engine)]
        return {
            "required": {"model": ("MODEL", {"tooltip": "Any diffusion model, with its LoRAs or before them."})},
            "optional": {
                "engine": ([AUTO, *names], {"default": AUTO, "tooltip": "auto picks the best engine for each image."}),
                "when_no_engine_fits": (
                    list(POLICIES),
                    {"default": BUILD, "tooltip": "While an engine is built in the background, PyTorch runs."},
                ),
                "precision": PRECISION,
                "wait": ("BOOLEAN", {"default": False, "tooltip": "Hold the queue until the engine is built."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, engine: str = AUTO, input_types: dict[str, str] | None = None) -> bool | str:
        """Accept any engine's name. It may come from a Build node in the same workflow, so it is checked later."""
        from comfy_execution.validation import validate_node_input

        given = (input_types or {}).get("model", "MODEL")
        return validate_node_input(given, "MODEL") or f"model takes a MODEL, and is given {given}."

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **inputs: Any) -> str:
        return version(node_id, inputs)

    def load(
        self,
        model: Any,
        engine: str = AUTO,
        when_no_engine_fits: str = BUILD,
        node_id: str | None = None,
        precision: str = DEFAULT_PRECISION,
        wait: bool = False,
    ) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.adapters.model import with_engines
        from ..trt_builder.runtime.selection import Preferences

        preferences = Preferences(
            None if engine == AUTO else engine, when_no_engine_fits=when_no_engine_fits, precision=precision, wait=wait
        )
        return (with_engines(model, preferences, node_id),)
