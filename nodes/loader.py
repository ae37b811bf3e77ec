from typing import Any

from ..trt_builder.core.policy import BUILD, POLICIES
from ..trt_builder.core.precisions import DEFAULT_PRECISION, PRECISIONS
from ..trt_builder.hosts.comfyui import running

AUTO = "auto"
PRECISION = (
    list(PRECISIONS),
    {"default": DEFAULT_PRECISION, "tooltip": "8 bits are faster, but change images in detail."},
)


class TensorRTUNetLoader:
    DESCRIPTION = "Runs the model on engines. Whatever an engine cannot honour runs in PyTorch, and the node says why."
    CATEGORY = "TensorRT"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = [engine.name for engine in running.store().summaries()[0] if running.is_for_a_unet(engine)]
        return {
            "required": {"model": ("MODEL",)},
            "optional": {
                "engine": ([AUTO, *names], {"default": AUTO, "tooltip": "auto picks the best engine for each call."}),
                "when_no_engine_fits": (
                    list(POLICIES),
                    {"default": BUILD, "tooltip": "While an engine is built in the background, PyTorch runs."},
                ),
                "precision": PRECISION,
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, engine: str = AUTO) -> bool:
        """The engine may be built earlier in the same workflow, so its name is checked when the node runs."""
        return True

    def load(
        self,
        model: Any,
        engine: str = AUTO,
        when_no_engine_fits: str = BUILD,
        node_id: str | None = None,
        precision: str = DEFAULT_PRECISION,
    ) -> tuple[Any]:
        from ..trt_builder.hosts.comfyui.loader import with_engines
        from ..trt_builder.runtime.choice import Preferences

        preferences = Preferences(
            None if engine == AUTO else engine, when_no_engine_fits=when_no_engine_fits, precision=precision
        )
        return (with_engines(model, preferences, node_id),)
