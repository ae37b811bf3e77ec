"""The switch's two places in ComfyUI's server: where a prompt comes in, and where nodes are shown it to save it."""

import functools
import logging
from typing import Any

from ..private_api import SWITCH, missing
from ..prompt_graph import Prompt
from . import setting
from .bypassed import sources_of_bypassed_loaders
from .prompts import with_loaders, without_loaders

log = logging.getLogger(__name__)


def install(server: Any) -> None:
    if fixed := setting.state()["fixed"]:
        log.info("TRT Builder: Speed up every workflow: %s", fixed)
    if missing(SWITCH):
        return
    from comfy_execution.graph import DynamicPrompt

    @functools.wraps(theirs := DynamicPrompt.get_original_prompt)
    def as_submitted(prompt: Any) -> Prompt:
        """Return one copy for all nodes, since some write into it what the next one saves."""
        if "_trt_builder_prompt" not in vars(prompt):
            prompt._trt_builder_prompt = without_loaders(theirs(prompt))
        return prompt._trt_builder_prompt

    DynamicPrompt.get_original_prompt = as_submitted
    server.add_on_prompt_handler(on_prompt)


def on_prompt(request: Any) -> Any:
    """Return the request that is to run. If this raises, the host logs that and runs the request as it came."""
    from nodes import NODE_CLASS_MAPPINGS

    if not (isinstance(request, dict) and isinstance(request.get("prompt"), dict)):
        return request
    prompt = without_loaders(request["prompt"])  # One that is sent again from the history has them.
    if setting.state()["on"]:
        prompt = with_loaders(prompt, NODE_CLASS_MAPPINGS, _left_out(request))
    return request | {"prompt": prompt}


def _left_out(request: dict[str, Any]) -> set[Any]:
    try:
        return sources_of_bypassed_loaders(request["extra_data"]["extra_pnginfo"]["workflow"])
    except (LookupError, TypeError, AttributeError):  # A script sends no workflow, or anything in its place.
        return set()
