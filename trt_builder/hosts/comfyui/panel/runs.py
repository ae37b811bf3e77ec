"""Where a prompt's time went, from its start to its last result. While it runs, only the clock is read."""

import functools
import itertools
import time
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import running
from ..private_api import RUNS, missing
from ..prompt_graph import PromptGraph, links_only

if TYPE_CHECKING:
    from ....runtime.report import Report

STAGES = LOADING, ENCODING, SAMPLING, DECODING, OTHER = "loading", "encoding", "sampling", "decoding", "other"
_ENCODERS = {"CLIP", "CLIP_VISION", "AUDIO_ENCODER", "VAE"}
_MODELS = {"MODEL", "CONTROL_NET", "MODEL_PATCH", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL", *_ENCODERS}
_ENGINE, _PYTORCH = "engine", "PyTorch"


class _Run:
    """Is one of the host's progress handlers."""

    name, enabled = "trt_builder", True

    def __init__(self, prompt_id: str, prompt: Any) -> None:
        self.prompt_id = prompt_id
        self._nodes: Mapping[str, Any] = ChainMap(prompt.original_prompt, prompt.ephemeral_prompt)
        self._marks: list[tuple[float, str | None]] = [(time.perf_counter(), None)]
        """From when on which node has run, if any."""
        self._unfinished: set[str] = set()
        self._ran_on: dict[str | None, set[str]] = defaultdict(set)

    def start_handler(self, node_id: str, *_: Any) -> None:
        self._unfinished.add(node_id)
        self._marks.append((time.perf_counter(), node_id))

    def finish_handler(self, node_id: str, *_: Any) -> None:
        self._unfinished.discard(node_id)
        self._marks.append((time.perf_counter(), None))

    def update_handler(self, *_: Any) -> None:
        """Steps do not matter here."""

    def reset(self) -> None:
        """The next prompt begins. A node that another has made may have a model or a tensor as its input."""
        self._nodes = links_only(self._nodes)

    def note(self, report: "Report") -> None:
        ways = {_ENGINE: report.engines, _PYTORCH: report.fallbacks or report.left_out}
        self._ran_on[self._marks[-1][1]] |= {way for way, ran in ways.items() if ran}

    @functools.cached_property
    def summary(self) -> dict[str, Any] | None:
        """None if it has failed or was cancelled, or if the host's cache had every result."""
        from nodes import NODE_CLASS_MAPPINGS

        if self._unfinished or not any(node for _, node in self._marks):
            return None
        graph = PromptGraph(dict(self._nodes), NODE_CLASS_MAPPINGS)
        seconds, ways = dict.fromkeys(STAGES, 0.0), defaultdict[str, set[str]](set)
        for (start, node), (end, _) in itertools.pairwise(self._marks):
            seconds[stage := OTHER if node is None else stage_of(graph, node)] += end - start
            if stage not in (LOADING, OTHER):
                ways[stage] |= self._ran_on[node] or {_PYTORCH}
        return {"seconds": seconds, "ran_on": {stage: sorted(own, key=str.lower) for stage, own in ways.items()}}


_runs: list[_Run] = []
"""The last two, since the latest may not have ended."""


def install() -> None:
    if missing(RUNS):
        return
    from comfy_execution.progress import ProgressRegistry

    @functools.wraps(theirs := ProgressRegistry.__init__)
    def for_a_prompt(registry: Any, *args: Any, **kwargs: Any) -> None:
        theirs(registry, *args, **kwargs)
        registry.register_handler(run := _Run(registry.prompt_id, registry.dynprompt))
        _runs[:] = [*_runs[-1:], run]

    ProgressRegistry.__init__ = for_a_prompt


def note(report: "Report") -> None:
    """Count an image for the node that is running."""
    if _runs:
        _runs[-1].note(report)


def last() -> dict[str, Any] | None:
    """Return the `seconds` of each stage of the prompt that ended last, and what its networks `ran_on`."""
    if not (runs := list(_runs)):
        return None
    going = {item[1] for item in running.prompts()}
    return next((run.summary for run in reversed(runs) if run.prompt_id not in going), None)


def stage_of(graph: PromptGraph, node: str) -> str:
    """Go by the types that a node takes and gives, so that other packs' nodes count too."""
    takes, gives = {kind for _, _, kind in graph.links_into(node)}, set(graph.outputs(node))
    if "LATENT" in gives and takes & {"MODEL", "GUIDER"}:
        return SAMPLING
    if gives & _MODELS and not gives & {"LATENT", "CONDITIONING"}:
        return LOADING
    if {"VAE", "LATENT"} <= takes and gives & {"IMAGE", "AUDIO", "VIDEO"}:
        return DECODING
    return ENCODING if takes & _ENCODERS and gives else OTHER
