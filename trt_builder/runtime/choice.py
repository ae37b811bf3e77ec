"""Picking the engine for a call, and ordering the engines that are missing."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from .. import backends
from ..backends.fused import check_precision
from ..compiler.request import Request, is_tunable
from ..core.errors import EngineError, NoEngineFits, TRTBuilderError
from ..core.host import Architecture, Host
from ..core.policy import BUILD, STOP
from ..core.profiles import CallShape, Profile
from ..models import FAMILIES
from ..service.jobs import JOBS, Job
from ..store import Manifest, Spec, Store, Summary, automatic
from ..store.manifest import DEFAULT_PRECISION
from .engine import needs_tuning

IMAGES_BEFORE_STATIC = 3
MAX_PENDING_BUILDS = 4

# Outlives each chooser, because a change to the workflow makes a new one.
_images_on_ranged_plans: Counter[tuple[str, CallShape]] = Counter()


@dataclass(frozen=True)
class Preferences:
    engine: str | None = None
    backend: str = backends.AUTO
    when_no_engine_fits: str = BUILD
    precision: str = DEFAULT_PRECISION


class Chooser:
    """Looks at the store once for each image, so that engines never change within one."""

    def __init__(
        self, store: Store, architecture: Architecture, host: Host, device: torch.device, preferences: Preferences
    ) -> None:
        self.store, self.architecture, self.host, self.device = store, architecture, host, device
        check_precision(preferences.precision, device, architecture.dtype)
        self.preferences = preferences
        self._engines: list[Summary] | None = None
        self._opened: dict[str, Manifest | str] = {}
        self._chosen: dict[CallShape, Manifest | str] = {}
        self._verified: set[tuple[str, float]] = set()

    def engines(self) -> list[Summary]:
        """For this model and precision, as the store had them when the image began."""
        if self._engines is None:
            self._engines = [engine for engine in self.store.summaries()[0] if self._is_for_this_model(engine.spec)]
        return self._engines

    def pending_build(self, call: CallShape) -> Job | None:
        return next((job for job in JOBS.pending(self.store) if self._serves(job.request.spec, call)), None)

    def next_image(self) -> None:
        self._engines = None
        self._opened.clear()
        self._chosen.clear()

    def choose(self, call: CallShape) -> Manifest | str:
        """The engine for `call`, or why it runs in PyTorch."""
        if call not in self._chosen:
            self._chosen[call] = self._choose(call)
        return self._chosen[call]

    def check_named_engine(self) -> None:
        """Refuse a name that cannot serve this model, now or once its build ends."""
        name = self.preferences.engine
        if name is None or any(job.name == name for job in JOBS.pending(self.store)):
            return
        engine = self.store.find(name)
        if engine is None:
            problem = self.store.summaries()[1].get(name, "There is no such engine.")
        elif engine.spec.architecture.id != self.architecture.id:
            problem = f"It was built for {engine.spec.architecture}, and this model is another {self.architecture}."
        elif engine.spec.precision != self.preferences.precision:
            problem = f"Its precision is {engine.spec.precision!r}, and the loader's is {self.preferences.precision!r}."
        else:
            problem = backends.mismatch(engine.spec, self.device) or ""
        if problem:
            raise NoEngineFits(f"Engine {name!r} cannot be used. {problem} Set engine to 'auto', or pick another.")
        self.store.keep(name)

    def _choose(self, call: CallShape) -> Manifest | str:
        name, backend = self.preferences.engine, self.preferences.backend
        allowed = [
            engine
            for engine in self.engines()
            if backend in (backends.AUTO, engine.spec.environment.backend)
            # What is built because the named engine does not fit must be used once it is there.
            and (name in (None, engine.name) or self.preferences.when_no_engine_fits == BUILD)
        ]
        problems = []
        for each in sorted((e for e in allowed if e.spec.takes(call)), key=lambda e: self._rank(e, call)):
            engine = backends.mismatch(each.spec, self.device) or self._open(each.name)
            if isinstance(engine, str):
                problems.append(f"{each.name} cannot be used. {engine}")
                continue
            self._improve(engine, call)
            if engine.speedup is not None and engine.speedup < 1:
                return f"Engine {engine.name} ran at {engine.speedup:.2f}x of PyTorch's speed on this card."
            return engine
        problems = problems or self._unreadable(call)
        if allowed and not problems:
            nearest = min(allowed, key=lambda e: abs(e.spec.call.width * e.spec.call.height - call.width * call.height))
            other = ", with other references or inputs" * (nearest.spec.call.extras != call.extras)
            problems.append(f"The nearest, {nearest.name}, covers {nearest.spec.profile}{other}.")
        return self._without_engine(call, " ".join([f"No engine fits {call}.", *problems[:1]]))

    def _rank(self, engine: Summary, call: CallShape) -> tuple[int | str, ...]:
        spec = engine.spec
        return (
            engine.name != self.preferences.engine,
            backends.has_hopper_fault(spec.environment),
            backends.NAMES.index(spec.environment.backend),
            max(0, call.batch - spec.profile.largest_call.batch),
            not spec.is_exact(call),
            engine.speedup is None,
            spec.profile.pixels,
            engine.name,
        )

    def _open(self, name: str) -> Manifest | str:
        """The engine, or what is wrong with it."""
        if name not in self._opened:
            try:
                engine = self._opened[name] = self.store.open(name)
                if (name, engine.written) not in self._verified:
                    self.store.require_intact(engine)
                    self._verified.add((name, engine.written))
                automatic.note_use(self.store, name)
            except EngineError as error:
                self._opened[name] = str(error)
        return self._opened[name]

    def _unreadable(self, call: CallShape) -> list[str]:
        specs = ((name, self.store.spec_of(name), problem) for name, problem in self.store.summaries()[1].items())
        return [
            f"{name} cannot be used. {problem}" for name, spec, problem in specs if spec and self._serves(spec, call)
        ]

    def _without_engine(self, call: CallShape, reason: str) -> str:
        policy = self.preferences.when_no_engine_fits
        job = self.pending_build(call)
        if policy == STOP:
            remedy = f"Wait for {job.name}, which is being built" if job else f"Build one with {self.host.builder}"
            raise NoEngineFits(f"{reason} {remedy}, or change when_no_engine_fits.")
        if job:
            return f"{reason} {job.name} is being built in the background."
        return f"{reason} {self._order(call, self.preferences.backend)}" if policy == BUILD else reason

    def _serves(self, spec: Spec, call: CallShape) -> bool:
        return self._is_for_this_model(spec) and spec.takes(call)

    def _is_for_this_model(self, spec: Spec) -> bool:
        return spec.architecture.id == self.architecture.id and spec.precision == self.preferences.precision

    def _improve(self, engine: Manifest, call: CallShape) -> None:
        """Tune an engine that is not yet tuned, and give a size that keeps coming its own plans."""
        if is_tunable(engine.spec) and needs_tuning(engine):
            JOBS.tune(self._request(engine.spec), self.host)
        preferences = self.preferences
        if not engine.spec.is_exact(call) and preferences.when_no_engine_fits == BUILD and not preferences.engine:
            key = self.architecture.id, call if engine.spec.block_by_block else replace(call, tokens=0)
            _images_on_ranged_plans[key] += 1
            if _images_on_ranged_plans[key] >= IMAGES_BEFORE_STATIC:
                self._order(call, engine.spec.environment.backend)

    def _order(self, call: CallShape, backend: str) -> str:
        """Queue a static engine for `call`, and say what came of it."""
        try:
            environment = backends.environment(backend, self.device, self.architecture.dtype)
            profile = Profile.around(call)
        except TRTBuilderError as error:
            return f"None can be built: {error}"
        by_block = FAMILIES[self.architecture.family].block_by_block
        exact = call if by_block else replace(call, tokens=profile.prompt_tokens.opt)
        spec = Spec(self.architecture, profile, exact, environment, False, self.preferences.precision, by_block)
        if not profile.covers(call):
            return f"None can be built: engines take prompts of at most {profile.prompt_tokens.max} tokens."
        if failure := JOBS.failure(self._request(spec)):
            return f"{failure} Use {self.host.builder} to try again."
        if len(JOBS.pending(self.store)) >= MAX_PENDING_BUILDS:
            return "One will be built once the other builds have ended."
        try:
            job = JOBS.build(replace(self._request(spec), automatic=True), self.host)
        except TRTBuilderError as error:
            return f"None can be built: {error}"
        return f"{job.name} is being built in the background."

    def _request(self, spec: Spec) -> Request:
        return Request.of(spec, self.store, self.host, self.device)
