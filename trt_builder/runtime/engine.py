"""An engine in memory."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from .. import backends
from ..backends import fused
from ..backends.plan import Plan
from ..store import Manifest, Store
from ..store.manifest import PYTORCH, TUNER, Choice, PlanRecord, Shapes, StoredFile


class Engine:
    """Finds the choice for each part, and loads plans as they are first needed. Dropping it frees them all."""

    def __init__(
        self, choices: Iterable[Choice], load: Callable[[str, PlanRecord], Plan], can_be_captured: bool = True
    ) -> None:
        self._load = load
        self._plans: dict[str, Plan] = {}
        self._choices: dict[tuple[str, str], list[Choice]] = {}
        self._found: dict[tuple[str, str, Shapes], Choice | None] = {}
        for choice in sorted(choices, key=lambda choice: not choice.exact):
            usable = replace(choice, tactic=PYTORCH, plan=None) if _is_stale(choice) else choice
            self._choices.setdefault((choice.kind, choice.part), []).append(usable)
        self.kinds = frozenset(kind for kind, _ in self._choices)
        self.can_be_captured = can_be_captured

    @classmethod
    def open(cls, manifest: Manifest, store: Store, device: torch.device) -> "Engine":
        # ONNX Runtime allocates and waits on the card, which no CUDA graph can hold.
        can_be_captured = device.type != "cuda" or manifest.spec.environment.backend != backends.ONNXRUNTIME
        return cls(
            manifest.choices, lambda tactic, record: load_plan(tactic, record, store.read, device), can_be_captured
        )

    def choice(self, kind: str, part: str, shapes: Shapes) -> Choice | None:
        key = kind, part, shapes
        if key not in self._found:
            self._found[key] = next((c for c in self._choices.get((kind, part), ()) if c.covers(shapes)), None)
        return self._found[key]

    def typical_ms(self, kind: str, part: str) -> float:
        """What the part costs at some shape, as a stand-in where no choice covers the actual one."""
        return next((choice.timings.get(choice.tactic, 0.0) for choice in self._choices.get((kind, part), ())), 0.0)

    def plan(self, tactic: str, record: PlanRecord) -> Plan:
        if record.key not in self._plans:
            self._plans[record.key] = self._load(tactic, record)
        return self._plans[record.key]


def load_plan(tactic: str, record: PlanRecord, read: Callable[[StoredFile], bytes], device: torch.device) -> Plan:
    cache = read(record.cache) if record.cache else None
    return backends.implementation(tactic).LoadedPlan(read(record.plan), cache, device)


def needs_tuning(engine: Manifest) -> bool:
    return engine.speedup is None or engine.tuner < TUNER or any(map(_is_stale, engine.choices))


def _is_stale(choice: Choice) -> bool:
    """Whether it needs a Triton that is gone, or its plan was compiled by another release of PyTorch."""
    if choice.tactic in fused.TACTICS:
        return not fused.is_installed()
    return choice.plan is not None and choice.plan.version not in (None, torch.__version__)
