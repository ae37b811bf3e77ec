"""A prompt's run, from its start to its last result. While it runs, only the clock is read."""

import functools
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from ....core.lru import keep_recent
from ..private_api import RUNS, missing
from ..prompt_graph import PromptGraph
from .node_states import note_needed
from .passes import Pass, Passes, saved_by

if TYPE_CHECKING:
    from .benchmark import Sampling

STAGES = LOADING, ENCODING, SAMPLING, DECODING, OTHER = "loading", "encoding", "sampling", "decoding", "other"
_ENCODERS = {"CLIP", "CLIP_VISION", "AUDIO_ENCODER", "VAE"}
_MODELS = {"MODEL", "CONTROL_NET", "MODEL_PATCH", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL", *_ENCODERS}
_ENGINE, _PYTORCH = "engine", "PyTorch"
_MAX_SAMPLINGS = 4

log = logging.getLogger(__name__)


class Run:
    """Is one of the host's progress handlers."""

    name, enabled = "trt_builder", True

    def __init__(self, prompt: Any = None, measures: bool = False) -> None:
        self.measures = measures
        self.passes: dict[Hashable, Passes] = {}
        """By loader."""
        self.samplings: dict[Hashable, tuple[Pass, Sampling]] = {}
        self.messages: list[str] = []
        """Of the switch's loaders, which have no node to show them."""
        self.seconds: dict[str, float] = {}
        """By stage, once it has ended with a result."""
        self.ran_on: dict[str, list[str]] = {}
        self._prompt = prompt
        self._marks: list[tuple[float, str | None]] = [(time.perf_counter(), None)]
        """From when on which node has run, if any."""
        self._finished: dict[str, bool] = {}
        self._ways: dict[str | None, set[str]] = defaultdict(set)

    def start_handler(self, node_id: str, *_: Any) -> None:
        self._finished[node_id] = False
        self._marks.append((time.perf_counter(), node_id))

    def finish_handler(self, node_id: str, *_: Any) -> None:
        self._finished[node_id] = True
        self._marks.append((time.perf_counter(), None))

    def update_handler(self, *_: Any) -> None:
        """Steps do not matter here."""

    def reset(self) -> None:
        """The next prompt has a handler of its own."""

    def add(self, loader: Hashable, new: Passes, done: Pass, sampling: "Sampling | None") -> Passes:
        """Count a pass for the node that is running, and return all of its loader's. `new` is for the first."""
        ways = {_ENGINE: done.report.engines, _PYTORCH: done.report.fallbacks or done.report.left_out}
        self._ways[self._marks[-1][1]] |= {way for way, ran in ways.items() if ran}
        if sampling and sampling.steps > 0:
            keep_recent(self.samplings, done.key, (done, sampling), _MAX_SAMPLINGS)
        new.all = [*self.passes.get(loader, new).all, done]  # Another thread may be reading the earlier list.
        self.passes[loader] = new
        return new

    @property
    def saved(self) -> float | None:
        return saved_by([each for passes in list(self.passes.values()) for each in passes.all])

    @property
    def speedup(self) -> float | None:
        """The gain in the whole wait. Whatever was not measured counts as no faster than without engines."""
        saved, wait = self.saved, sum(self.seconds.values())
        return (wait + saved) / wait if wait and saved is not None else None

    @property
    def ran_anything(self) -> bool:
        return bool(self.passes) or any(node for _, node in self._marks)

    def end(self, succeeded: bool) -> None:
        """Add up the stages, and let go of the prompt, whose nodes may have a model or a tensor as their input."""
        prompt, self._prompt = self._prompt, None
        if prompt is None:
            self.seconds = {OTHER: time.perf_counter() - self._marks[0][0]} if succeeded else {}
            return
        from nodes import NODE_CLASS_MAPPINGS

        graph = PromptGraph(prompt.original_prompt | prompt.ephemeral_prompt, NODE_CLASS_MAPPINGS)
        note_needed(graph.needed_by(self._finished))
        seconds, ways = dict.fromkeys(STAGES, 0.0), defaultdict[str, set[str]](set)
        for (start, node), (end, _) in itertools.pairwise(self._marks):
            seconds[stage := OTHER if node is None else stage_of(graph, node)] += end - start
            if stage not in (LOADING, OTHER) or self._ways[node]:
                ways[stage] |= self._ways[node] or {_PYTORCH}
        if succeeded and all(self._finished.values()):
            self.seconds, self.ran_on = seconds, {stage: sorted(own, key=str.lower) for stage, own in ways.items()}


_going: Run | None = None
_last: Run | None = None


def last() -> Run | None:
    """Return the run that ended last. A prompt whose results were all in the host's cache is none."""
    return _last


def tell(message: str) -> None:
    if _going:
        _going.messages.append(message)


def joined() -> AbstractContextManager[Run]:
    """Give the run that is going. Where ComfyUI is used as a library, each pass is a run of its own."""
    return nullcontext(_going) if _going else _alone(Run())


def measuring() -> AbstractContextManager[Run]:
    """Meanwhile, passes go to a run that is shown nowhere."""
    return _alone(Run(measures=True))


def install(server: Any, on_end: Callable[[Run], None]) -> None:
    if missing(RUNS):
        return
    from comfy_execution.progress import ProgressRegistry

    queue = server.prompt_queue

    @functools.wraps(begin := ProgressRegistry.__init__)
    def for_a_prompt(registry: Any, *args: Any, **kwargs: Any) -> None:
        global _going
        begin(registry, *args, **kwargs)
        if queue.currently_running:
            registry.register_handler(_going := Run(registry.dynprompt))

    @functools.wraps(theirs := queue.task_done)
    def task_done(*args: Any, **kwargs: Any) -> Any:
        try:
            if (run := _going) and _end(succeeded=getattr(kwargs.get("status"), "completed", True)):
                on_end(run)
        except Exception:  # It would end the thread that runs ComfyUI's prompts.
            log.exception("TRT Builder could not tell of a run")
        return theirs(*args, **kwargs)

    ProgressRegistry.__init__, queue.task_done = for_a_prompt, task_done


@contextmanager
def _alone(run: Run) -> Iterator[Run]:
    global _going
    _going = run
    try:
        yield run
    finally:
        _end(succeeded=True)


def _end(succeeded: bool) -> bool:
    """End the run that is going, and tell whether it has become the last one."""
    global _going, _last
    run, _going = _going, None
    if run is None or run.measures:
        return False
    run.end(succeeded)
    if run.ran_anything:
        if _last:
            _last.samplings.clear()  # They hold latents, and the nodes' states hold their runs.
        _last = run
    return run is _last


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
