"""An engine in memory."""

import functools
import json
import statistics
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch

from .. import backends
from ..backends import triton_library
from ..backends.registry import TACTICS, tactic_named
from ..backends.tactic import Kernel, Plan
from ..core.lru import keep_recent
from ..core.open_sizes import Constraints
from ..core.reasons import Code, Reason
from ..core.sources import is_current
from ..graph.signature import Signature, from_json
from ..store import Manifest, Store, compile_caches
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, TUNER, Choice, PlanRecord, Shapes, StoredFile, Trace

_MAX_LOOKUPS = 4096
# One call needs about one kernel for each choice.
KERNELS_PER_CHOICE = 2
_MAX_KEPT = 128
LAUNCHES_TIMED = 7

T = TypeVar("T")
_kept: dict[Hashable, Plan] = {}


class Engine:
    """Finds the choice for each part, and loads plans as they are first needed. Dropping it frees its kernels."""

    def __init__(
        self,
        choices: Sequence[Choice],
        load: Callable[[str, PlanRecord], Plan],
        can_be_captured: bool = True,
        caching: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._load, self._max_kernels = load, KERNELS_PER_CHOICE * len(choices)
        self._plans: dict[str, Plan] = {}
        self._kernels: dict[tuple[str, Shapes], Kernel] = {}
        self._choices: dict[tuple[str, str], list[Choice]] = {}
        self._found: dict[tuple[str, str, Shapes], Choice | None] = {}
        for choice in sorted(choices, key=lambda x: (not x.exact, x.high if x.part == ATTENTION else ())):
            usable = replace(choice, tactic=PYTORCH, plan=None) if is_stale(choice) else choice
            self._choices.setdefault((choice.kind, choice.part), []).append(usable)
        self.choices = [choice for some in self._choices.values() for choice in some]
        self._caching, self._compiled = caching, dict[Hashable, None]()
        self._renewed: set[str] = set()
        self._launches: dict[str, list[float]] = {}
        self._launch_ms: dict[str, float] = {}
        self.kinds = frozenset(kind for kind, _ in self._choices)
        self.can_be_captured, self.is_loaded_ahead, self.settings_read = can_be_captured, False, frozenset[str]()
        self.traces: list[tuple[Trace, Signature]] = []
        """Those of the host's present code, each with the signature of its arguments."""

    @classmethod
    def open(cls, manifest: Manifest, store: Store, device: torch.device) -> "Engine":
        # ONNX Runtime allocates and waits on the card, which no CUDA graph can hold.
        can_be_captured = device.type != "cuda" or manifest.spec.environment.backend != backends.ONNXRUNTIME
        caching = functools.partial(
            compile_caches.caching_in, compile_caches.folder_of(store.home, manifest.name), device
        )
        engine = cls(
            manifest.choices, lambda name, plan: load_plan(name, plan, store.read, device), can_be_captured, caching
        )
        engine.traces = [(x, from_json(x.example.arguments)) for x in manifest.traces if is_current(x.source)]
        engine.settings_read = frozenset(key for trace, _ in engine.traces for key, _ in trace.example.settings)
        return engine

    def choice(self, kind: str, part: str, shapes: Shapes) -> Choice | None:
        key = kind, part, shapes
        if key not in self._found:
            found = next((c for c in self._choices.get((kind, part), ()) if _takes(c, shapes)), None)
            keep_recent(self._found, key, found, _MAX_LOOKUPS)
        return self._found[key]

    def typical_ms(self, kind: str, part: str) -> float:
        """Return what the part costs at some shape, as a stand-in where no choice covers the actual one."""
        return next((choice.timings.get(choice.tactic, 0.0) for choice in self._choices.get((kind, part), ())), 0.0)

    def note_launch(self, graph: str, ms: float) -> None:
        """Note the time of a launch. The quickest stretch counts: in others, Python may wait or share a core."""
        (times := self._launches.setdefault(graph, [])).append(ms)
        if len(times) == LAUNCHES_TIMED:
            median = statistics.median(self._launches.pop(graph))
            self._launch_ms[graph] = min(median, self._launch_ms.get(graph, median))

    def launch_ms(self, graph: str) -> float:
        """Return how long this machine's CPU takes to launch a traced block's kernels. It is 0 until that is known."""
        return self._launch_ms.get(graph, 0.0)

    def why_no_plan(self, kind: str) -> Reason:
        if kind not in self.kinds:
            return Code.OTHER_SETTINGS()
        choices = (choice for (own, _), some in self._choices.items() if own == kind for choice in some)
        causes = [cause for choice in choices if not choice.plan for cause in choice.rejected.values()]
        return Code.TACTIC_FAILED(causes[0]) if causes else Code.NO_PLAN()

    def kernel(self, tactic: str, record: PlanRecord, shapes: Shapes) -> Kernel:
        """Return a plan's kernel for some shapes. Each may own a context, so only those used last are kept."""
        kernel = self._kernels.get((record.key, shapes)) or self.plan(tactic, record).kernel(shapes)
        return keep_recent(self._kernels, (record.key, shapes), kernel, self._max_kernels)

    def plan(self, tactic: str, record: PlanRecord) -> Plan:
        if record.key not in self._plans:
            for own, each in [(tactic, record), *self._behind(record)]:
                if each.key not in self._plans:
                    self._plans[each.key] = self.with_own_caches(each.key, functools.partial(self._load, own, each))
        return self._plans[record.key]

    def with_own_caches(self, key: Hashable, work: Callable[[], T]) -> T:
        """Run work that may compile kernels the first time that it is done."""
        if key in self._compiled:
            return work()
        keep_recent(self._compiled, key, None, _MAX_LOOKUPS)
        with self._caching():
            return work()

    def new_caches(self) -> dict[str, bytes]:
        """Return the caches of plans that have run after their stored one was refused, by key and each once."""
        keys = {key for key, _ in self._kernels if self._plans[key].is_cache_refused} - self._renewed
        self._renewed |= keys
        return {key: cache for key in keys if (cache := self._plans[key].cache())}

    def _behind(self, record: PlanRecord) -> list[tuple[str, PlanRecord]]:
        """Return the plans for open sizes that are loaded with an exact one. The next prompt would wait for them."""
        parts = (some for some in self._choices.values() if self.traces and any(c.plan == record for c in some))
        return [(choice.tactic, choice.plan) for some in parts for choice in some if choice.plan and not choice.exact]


def load_plan(tactic: str, record: PlanRecord, read: Callable[[StoredFile], bytes], device: torch.device) -> Plan:
    own, key = tactic_named(tactic), (record.plan, record.cache, device)
    assert own.load is not None
    plan = _kept.get(key) or own.load(read(record.plan), read(record.cache) if record.cache else None, device)
    return keep_recent(_kept, key, plan, _MAX_KEPT) if own.leaks else plan


def needs_tuning(engine: Manifest, conditions: tuple[str, ...] | None = None) -> bool:
    if engine.spec.traced:
        tunings = [trace.tuned_with for trace in engine.traces if trace.graph and is_current(trace.source)]
        kinds = {trace.kind for trace in engine.traces if is_current(trace.source)}
    else:
        tunings, kinds = [engine.tuned_with], {choice.kind for choice in engine.choices}
    untuned = (
        engine.speedup is None or engine.tuner < TUNER or any(is_stale(x) for x in engine.choices if x.kind in kinds)
    )
    return bool(tunings) and (untuned or any(each is None or conditions not in (None, each) for each in tunings))


def _takes(choice: Choice, shapes: Shapes) -> bool:
    if not choice.covers(shapes):
        return False
    if not (choice.plan and choice.plan.constraints):
        return True
    return Constraints(*json.loads(choice.plan.constraints)).solve([x for shape in shapes for x in shape]) is not None


def is_stale(choice: Choice) -> bool:
    """Tell whether it needs a Triton that is gone, a tactic that is, or another release of PyTorch."""
    if choice.plan is not None:
        return choice.plan.version not in (None, torch.__version__)
    if choice.tactic not in TACTICS:
        return choice.tactic != IN_PARTS
    return TACTICS[choice.tactic].toolkit is not None and not triton_library.is_installed()
