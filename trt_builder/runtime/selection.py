"""Picking the engine for a call, and ordering the engines that are missing."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from .. import backends
from ..backends.triton_library import check_precision_for
from ..core.errors import EngineError, NoEngineFits
from ..core.host import Architecture, Host
from ..core.policy import BUILD, STOP
from ..core.precisions import DEFAULT_PRECISION
from ..core.profiles import CallShape
from ..core.reasons import Code, Reason
from ..models import FAMILIES
from ..store import Manifest, Spec, Store, Summary, automatic, traces
from ..store.manifest import Example, Trace
from .shown import Shown
from .trials import Trial, trial_of

IMAGES_BEFORE_STATIC = 3
_SECONDS_BETWEEN_NOTES = 60

# Outlives each selector, because a change to the workflow makes a new one.
_images_on_ranged_plans: Counter[tuple[str, CallShape]] = Counter()


@dataclass(frozen=True)
class Preferences:
    engine: str | None = None
    backend: str = backends.AUTO
    when_no_engine_fits: str = BUILD
    precision: str = DEFAULT_PRECISION
    wait: bool = False
    """Traced blocks wait for their plans, where else they run in PyTorch meanwhile."""


@dataclass(frozen=True)
class Order:
    """How an engine comes by traces for the calls that it has none for."""

    place: Callable[[Sequence[Example]], Reason | None]
    """It returns what is being done, or None once the engine has the traces."""
    waits: bool = False


class BuildTarget(Protocol):
    """A model on this machine, and the callbacks through which the runtime asks for its engines."""

    @property
    def architecture(self) -> Architecture: ...
    @property
    def host(self) -> Host: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def store(self) -> Store: ...

    def advice(self) -> str:
        """Return what the user could install to make it faster."""

    def being_built(self) -> list[Spec]:
        """Return the engines that are being built for this store."""

    def order(
        self, call: CallShape, backend: str, precision: str, examples: Sequence[Example] = (), wait: bool = False
    ) -> Reason | None:
        """Queue an engine for `call`, and say what came of it."""

    def extend(self, spec: Spec, examples: Sequence[Example], wait: bool = False) -> Reason | None:
        """Queue more traces for an engine that is stored or being built, and say what came of it."""

    def tune_if_needed(self, engine: Manifest) -> object:
        """Have an engine tuned in the background. Returns its job, if it needs one."""

    def before_image(self) -> None:
        """Give a tuner its turn on the card, if that is due."""

    def note_time(self, call: CallShape, seconds: float) -> None:
        """Note the time that a call has taken, by which builds are ordered."""


class EngineSelector:
    """Looks at the store once for each image, so that engines never change within one."""

    def __init__(self, target: BuildTarget, preferences: Preferences) -> None:
        check_precision_for(target.architecture, preferences.precision, target.device)
        self.target, self.preferences = target, preferences
        self._store, self._architecture = target.store, target.architecture
        self._engines: list[Summary] | None = None
        self._opened: dict[str, Manifest | str] = {}
        self._chosen: dict[CallShape, Manifest | Reason] = {}
        self._verified: set[tuple[str, float]] = set()
        self.asked_for: dict[str, Order] = {}
        """The engines that the user has ordered for the calls of this image, by name."""
        self._shown = Shown((self._store.home, self._architecture.id, preferences.precision))
        self._trials: dict[CallShape, Trial] = {}
        self._in_this_call: ExitStack | None = None
        self._said: Reason | None = None
        self._last, self._noted = "", dict[str, float]()

    def engines(self) -> list[Summary]:
        """Return the engines for this model and precision, as the store had them when the image began."""
        if self._engines is None:
            self._engines = [engine for engine in self._store.summaries()[0] if self._is_for_this_model(engine.spec)]
        return self._engines

    def likely_engine(self) -> Manifest | None:
        """Return the engine that is named, or else was used last, before any call is known. Any thread may ask."""
        name, backend = self.preferences.engine, self.preferences.backend
        specs = (each.spec for each in self._store.summaries()[0] if self._is_for_this_model(each.spec))
        wanted = (x for x in specs if name in (None, x.name) and backend in (backends.AUTO, x.environment.backend))
        usable = [spec.name for spec in wanted if not self._why_unusable(spec)]
        return self._store.open(max(usable, key=functools.partial(automatic.last_use, self._store))) if usable else None

    def being_built(self, call: CallShape) -> str | None:
        """Return the name of an engine for `call`."""
        return next((spec.name for spec in self.target.being_built() if self._serves(spec, call)), None)

    def next_image(self) -> None:
        self._shown.next_image()
        self._look_again()
        self._trials.clear()
        self.target.before_image()

    @contextmanager
    def timing(self, call: CallShape) -> Iterator[None]:
        """Time one call of the network, within which its engine may be chosen."""
        started, outer = time.perf_counter(), self._in_this_call
        try:
            with ExitStack() as self._in_this_call:
                if call in self._trials:
                    self._in_this_call.enter_context(self._trials[call].timing())
                yield
        finally:
            self._in_this_call = outer
        self.target.note_time(call, time.perf_counter() - started)

    @property
    def is_trying(self) -> bool:
        """Whether a trial of the last image's engines has its first tries still to come."""
        return not all(trial.is_settled for trial in self._trials.values())

    def note_use(self, engine: Manifest, trace: Trace) -> None:
        if (now := time.monotonic()) >= self._noted.get(trace.id, now):
            self._noted[trace.id] = now + _SECONDS_BETWEEN_NOTES
            traces.note_use(self._store, engine.name, trace)

    def order_for(self, engine: Manifest | None) -> Order | None:
        """Return how a traced model's chosen engine comes by more traces, or None if nothing is to be built."""
        policy, call, waits = self.preferences.when_no_engine_fits, self._shown.unserved, self.preferences.wait
        if engine:  # It fits every call, so the policy only says whether PyTorch may run meanwhile.
            asked = self.asked_for.get(engine.name)
            waits |= policy == STOP or bool(asked and asked.waits)
            return Order(functools.partial(self.target.extend, engine.spec, wait=waits), waits)
        if call and (orders := list(self.asked_for.values())):
            waits = any(order.waits for order in orders)
            return Order(lambda examples: next(filter(None, [x.place(examples) for x in orders]), None), waits)
        if call is None or policy != BUILD:
            return None
        if coming := next((spec for spec in self.target.being_built() if self._serves(spec, call)), None):
            is_new = waits or not self._shown.has_size_of(call)
            return Order(functools.partial(self.target.extend, coming, wait=waits), waits) if is_new else None
        wanted = call, self.preferences.backend, self.preferences.precision
        return Order(functools.partial(self.target.order, *wanted, wait=waits), waits)

    def place(self, order: Order, examples: Sequence[Example]) -> tuple[Reason | None, bool]:
        """Order each example once in an image. Returns what came of it, and whether to choose again."""
        if new := self._shown.add(examples):
            self._said = order.place(new)
            if order.waits:
                self._look_again()
            elif self._shown.unserved and self._shown.joins_a_build:
                self._shown.finish_size()
                self._chosen.pop(self._shown.unserved, None)
        return self._said, bool(new) and order.waits

    def choose(self, call: CallShape) -> Manifest | Reason:
        """Return the engine for `call`, or why it runs in PyTorch."""
        if call not in self._chosen:
            chosen = self._chosen[call] = self._choose(call)
            self._last = self._last if isinstance(chosen, Reason) else chosen.name
        return self._chosen[call]

    def check_named_engine(self) -> None:
        """Refuse a name that is a mistake. An engine that only needs a rebuild stops nothing, unless that is asked."""
        name, precision = self.preferences.engine, self.preferences.precision
        if name is None or any(spec.name == name for spec in self.target.being_built()):
            return
        spec, problem = self._store.spec_of(name), None
        if name not in self._store.names():
            problem = "There is no such engine."
        elif spec and spec.architecture.id != self._architecture.id:
            problem = f"It was built for {spec.architecture}, and this model is another {self._architecture}."
        elif spec and spec.precision != precision:
            problem = f"Its precision is {spec.precision!r}, and the loader's is {precision!r}."
        elif self.preferences.when_no_engine_fits == STOP:
            problem = self._store.summaries()[1].get(name) or (
                backends.mismatch(spec, self.target.device) if spec else None
            )
        if problem:
            remedy = "Set engine to 'auto' or pick another, or if that input is linked, change the node that gives it."
            raise NoEngineFits(f"Engine {name!r} cannot be used. {problem} {remedy}")
        self._store.keep(name)

    def _look_again(self) -> None:
        self._engines = self._shown.unserved = None
        self._opened.clear()
        self._chosen.clear()

    def _choose(self, call: CallShape) -> Manifest | Reason:
        name, backend = self.preferences.engine, self.preferences.backend
        allowed = [
            engine
            for engine in self.engines()
            if backend in (backends.AUTO, engine.spec.environment.backend)
            # What is built because the named engine does not fit must be used once it is there.
            and (name in (None, engine.name) or self.preferences.when_no_engine_fits == BUILD)
        ]
        known = [spec.name for spec in (*(each.spec for each in self.engines()), *self.target.being_built())]
        if any(each not in known for each in self.asked_for):  # Its blocks are learnt from this call.
            allowed = []
        problems: list[Reason] = []
        slower: list[Manifest] = []
        for each in sorted((e for e in allowed if e.spec.takes(call)), key=lambda e: self._rank(e, call)):
            engine = self._why_unusable(each.spec) or self._open(each.name)
            if isinstance(engine, str):
                problems.append(Code.ENGINE_UNUSABLE(each.name, engine))
                continue
            if self.target.tune_if_needed(engine) and self._awaits_a_verdict(engine):
                return Code.BEING_TIMED(engine.name)
            if not slower:
                self._order_exact(engine, call)
            if engine.speedup is None or engine.is_outdated:
                return engine
            if engine.speedup >= 1:
                return self._on_trial(engine, call) if self._architecture.may_wait_for_python else engine
            slower.append(engine)
        if slower:
            return self._on_trial(slower[0], call)
        problems = problems or self._unreadable(call)
        if allowed and not problems:
            nearest = min(allowed, key=lambda e: abs(e.spec.call.width * e.spec.call.height - call.width * call.height))
            problems.append(Code.NEAREST_ENGINE(nearest.name, nearest.spec.profile))
        return self._without_engine(call, Code.NO_ENGINE_FITS(call).then(next(iter(problems), None)))

    def _awaits_a_verdict(self, engine: Manifest) -> bool:
        """Tell whether an engine is for a stage that may gain nothing, which only its tuning will tell."""
        return (
            self._architecture.is_stage and engine.speedup is None and not (engine.is_outdated or self.preferences.wait)
        )

    def _on_trial(self, engine: Manifest, call: CallShape) -> Manifest | Reason:
        """Return a tuned engine if real calls find it faster than PyTorch, or are to tell."""
        trial = trial_of(engine, call, self.target.device)
        if self._in_this_call and self.preferences.when_no_engine_fits != STOP and call not in self._trials:
            if trial not in self._trials.values():
                trial.next_image()
            self._trials[call] = trial
            self._in_this_call.enter_context(trial.timing())
        speedup = trial.speedup or engine.speedup or 0
        if trial.is_on_the_engine:
            return replace(engine, speedup=speedup)
        return Code.ENGINE_SLOWER(engine.name, f"{speedup:.2f}") if speedup < 1 else Code.ON_TRIAL(engine.name)

    def _rank(self, engine: Summary, call: CallShape) -> tuple[int | str, ...]:
        spec = engine.spec
        return (
            engine.name != self.preferences.engine,
            engine.name not in self.asked_for,
            engine.is_outdated,
            backends.NAMES.index(spec.environment.backend),
            max(0, call.batch - spec.profile.largest_call.batch),
            not spec.is_exact(call),
            spec.traced and engine.name != self._last,  # Another would have to learn the same patches again.
            engine.speedup is None,
            spec.profile.pixels,
            engine.name,
        )

    def _open(self, name: str) -> Manifest | str:
        """Return the engine, or what is wrong with it."""
        if name not in self._opened:
            try:
                engine = self._opened[name] = self._store.open(name)
                if (name, engine.written) not in self._verified:
                    self._store.require_intact(engine)
                    self._verified.add((name, engine.written))
                automatic.note_use(self._store, name)
            except EngineError as error:
                self._opened[name] = str(error)
        return self._opened[name]

    def _unreadable(self, call: CallShape) -> list[Reason]:
        specs = ((name, self._store.spec_of(name), problem) for name, problem in self._store.summaries()[1].items())
        return [
            Code.ENGINE_UNUSABLE(name, problem) for name, spec, problem in specs if spec and self._serves(spec, call)
        ]

    def _without_engine(self, call: CallShape, reason: Reason) -> Reason:
        preferences, coming = self.preferences, self.being_built(call)
        if FAMILIES[self._architecture.family].traced and not self._architecture.is_image_vae:
            self._shown.note_unserved(call, bool(coming))
            if self.order_for(None):
                return reason
        if coming:
            return reason.then(Code.BEING_BUILT(coming))
        if preferences.when_no_engine_fits == BUILD:
            return reason.then(self.target.order(call, preferences.backend, preferences.precision))
        return reason.then(Code.BUILD_BY_HAND(self.target.host.orderer or self.target.host.builder))

    def _serves(self, spec: Spec, call: CallShape) -> bool:
        return self._is_for_this_model(spec) and spec.takes(call) and not self._is_passed_over(spec)

    def _why_unusable(self, spec: Spec) -> str | None:
        fault = f"{backends.HOPPER_FAULT} So 'auto' passes it over." if self._is_passed_over(spec) else None
        return backends.mismatch(spec, self.target.device) or fault

    def _is_passed_over(self, spec: Spec) -> bool:
        """Tell whether an engine may give wrong values, and the user has asked neither for it nor for its backend."""
        asked = self.preferences.backend != backends.AUTO or spec.name in (self.preferences.engine, *self.asked_for)
        return not asked and backends.has_hopper_fault(spec.environment)

    def _is_for_this_model(self, spec: Spec) -> bool:
        return spec.architecture.id == self._architecture.id and spec.precision == self.preferences.precision

    def _order_exact(self, engine: Manifest, call: CallShape) -> None:
        """Give a size that keeps coming its own plans."""
        preferences = self.preferences
        may_build = preferences.when_no_engine_fits == BUILD and not preferences.engine
        if may_build and not (engine.spec.traced or engine.spec.is_exact(call)):
            key = self._architecture.id, replace(call, tokens=0)
            _images_on_ranged_plans[key] += 1
            if _images_on_ranged_plans[key] >= IMAGES_BEFORE_STATIC:
                self.target.order(call, engine.spec.environment.backend, preferences.precision)
