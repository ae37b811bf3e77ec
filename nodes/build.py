from typing import Any

from ..trt_builder import backends
from ..trt_builder.core.precisions import DEFAULT_PRECISION
from ..trt_builder.core.profiles import (
    MAX_FRAMES,
    MAX_IMAGES,
    MAX_SIDE,
    MAX_TOKENS,
    MIN_SIDE,
    PIXELS_PER_LATENT,
    Profile,
)
from ..trt_builder.hosts.comfyui.panel.node_states import begin, version
from .loader import AUTO, PRECISION

_ADVANCED = {"advanced": True}


def _number(default: int, low: int, high: int, tooltip: str, step: int = 1, shown: bool = False) -> tuple[str, Any]:
    options = {"default": default, "min": low, "max": high, "step": step, "tooltip": tooltip}
    return "INT", options if shown else options | _ADVANCED


def _switch(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "BOOLEAN", {"default": False, "tooltip": tooltip} | _ADVANCED


def _bounds(name: str, high: int, step: int = 1) -> dict[str, Any]:
    return {
        f"{end}_{name}": _number(0, 0, high, f"The {word} {name} to cover. 0 means the same as {name}.", step)
        for end, word in (("min", "smallest"), ("max", "largest"))
    }


class BuildTRTEngine:
    DESCRIPTION = "Builds an engine for this model's architecture. It serves every checkpoint and LoRA of that kind."
    SEARCH_ALIASES = ("tensorrt", "build tensorrt engine")
    CATEGORY = "TensorRT"
    FUNCTION = "run"
    OUTPUT_NODE = True
    RETURN_TYPES = ("MODEL", "STRING")
    RETURN_NAMES = ("model", "engine")
    OUTPUT_TOOLTIPS = ("The model that came in, unchanged.", "The engine's name, for the loader's engine input.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"model": ("MODEL", {"tooltip": "The model to build for. It is neither loaded nor changed."})},
            "optional": {
                "width": _number(512, MIN_SIDE, MAX_SIDE, "The usual width, in pixels.", PIXELS_PER_LATENT, shown=True),
                "height": _number(
                    512, MIN_SIDE, MAX_SIDE, "The usual height, in pixels.", PIXELS_PER_LATENT, shown=True
                ),
                "batch_size": _number(1, 1, MAX_IMAGES, "The usual number of images at once.", shown=True),
                "wait": _switch("Hold the queue until the engine is built."),
                "backend": (
                    list(backends.NAMES),
                    {"default": backends.AUTO, "tooltip": "auto takes the one that suits this card."} | _ADVANCED,
                ),
                **_bounds("width", MAX_SIDE, PIXELS_PER_LATENT),
                **_bounds("height", MAX_SIDE, PIXELS_PER_LATENT),
                **_bounds("batch_size", MAX_IMAGES),
                "prompt_tokens": _number(77, 1, MAX_TOKENS, "The usual prompt length: 77 for each 75 words or so."),
                "min_prompt_tokens": _number(1, 1, MAX_TOKENS, "The shortest prompt to take."),
                "max_prompt_tokens": _number(MAX_TOKENS, 1, MAX_TOKENS, "The longest prompt to take."),
                "whole_blocks": _switch("Run attention in TensorRT too, and skip the tuner."),
                "precision": PRECISION,
                "frames": _number(1, 1, MAX_FRAMES, "For video: the usual number of frames.", shown=True),
                **_bounds("frames", MAX_FRAMES),
                "reference_images": _number(0, 0, 8, "For Flux Kontext: how many, each of the image's own size."),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **inputs: Any) -> str:
        return version(node_id, inputs)

    def run(self, node_id: str | None = None, **inputs: Any) -> Any:
        """Build, and say so in the prompt's outputs if nothing is being built."""
        from ..trt_builder.hosts.comfyui.adapters.building import why_nothing_is_built

        result = self.build(node_id=node_id, **inputs)
        return {"ui": {"text": [why_nothing_is_built(node_id)]}, "result": result} if result[1] == AUTO else result

    def build(
        self,
        model: Any,
        width: int = 512,
        height: int = 512,
        batch_size: int = 1,
        wait: bool = False,
        backend: str = backends.AUTO,
        min_width: int = 0,
        max_width: int = 0,
        min_height: int = 0,
        max_height: int = 0,
        min_batch_size: int = 0,
        max_batch_size: int = 0,
        prompt_tokens: int = 77,
        min_prompt_tokens: int = 1,
        max_prompt_tokens: int = MAX_TOKENS,
        whole_blocks: bool = False,
        node_id: str | None = None,
        precision: str = DEFAULT_PRECISION,
        frames: int = 1,
        min_frames: int = 0,
        max_frames: int = 0,
        reference_images: int = 0,
    ) -> tuple[Any, str]:
        from ..trt_builder.hosts.comfyui.adapters.building import NO_ENGINE, build_engine
        from ..trt_builder.hosts.comfyui.panel.status import passing_through

        job = None
        begin(node_id, builds=True)
        with passing_through(node_id, NO_ENGINE):
            profile = Profile.of(
                (min_width or width, width, max_width or width),
                (min_height or height, height, max_height or height),
                (min_batch_size or batch_size, batch_size, max_batch_size or batch_size),
                (min_prompt_tokens, prompt_tokens, max_prompt_tokens),
                (min_frames or frames, frames, max_frames or frames),
            )
            job = build_engine(model, profile, backend, whole_blocks, wait, node_id, precision, reference_images)
        return model, job.name if job else AUTO
