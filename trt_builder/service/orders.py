"""From a model and a profile to the job that builds their engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .. import backends
from ..backends.triton_library import check_precision_for
from ..compiler.process.request import Request, is_tunable
from ..core import triton_setup
from ..core.errors import BackendUnavailable, BadProfile, NoEngineFits, TRTBuilderError
from ..core.host import Architecture, Host
from ..core.precisions import DEFAULT_PRECISION
from ..core.profiles import MIN_SIDE, USUAL_TOKENS, CallShape, Profile
from ..core.reasons import Code, Reason
from ..store import Manifest, Spec, Store
from ..store.manifest import Example
from . import demand
from .jobs import JOBS, Job

if TYPE_CHECKING:
    import torch

MAX_PENDING_BUILDS = 4
"""A loader orders no more while this many are."""
MAX_VAE_SIDE = 2560
"""It keeps a decoder's largest tensor below 2**31 elements."""


@dataclass(frozen=True)
class Target:
    """What an engine is for, and where it is kept."""

    architecture: Architecture
    host: Host
    device: "torch.device"
    store: Store
    usual_call: Callable[[Profile], CallShape] | None = None
    """Where the profile alone does not tell it."""

    @property
    def any_image(self) -> Profile:
        """The profile of an image VAE's engine. Its blocks are traced at the usual size, and at the largest."""
        sides = MIN_SIDE, 512 if self.device.type == "cuda" else 32, MAX_VAE_SIDE
        return Profile.of(sides, sides)

    def request(
        self,
        profile: Profile,
        backend: str = backends.AUTO,
        precision: str = DEFAULT_PRECISION,
        whole_blocks: bool = False,
        call: CallShape | None = None,
    ) -> Request:
        """Return a request, or raise if this machine cannot build it. `call` gets exact plans, if given."""
        environment = backends.environment(backend, self.device, self.architecture.dtype)
        if whole_blocks and backend == backends.AUTO and environment.backend == backends.TORCH:
            with suppress(BackendUnavailable):  # Whole blocks ask for TensorRT, also where `auto` avoids it.
                environment = backends.environment(backends.TENSORRT, self.device, self.architecture.dtype)
        check_precision_for(self.architecture, precision, self.device)
        if whole_blocks and precision != DEFAULT_PRECISION:
            raise BadProfile(f"{precision.upper()} runs outside TensorRT, unlike whole_blocks. Turn one of them off.")
        from ..models import FAMILIES

        family = FAMILIES[self.architecture.family]
        if profile.frames.max > 1 and not family.traced:
            raise BadProfile(f"{self.architecture.label} makes no video. Leave frames at 1.")
        call = call or (self.usual_call(profile) if self.usual_call else profile.usual_call)
        call = replace(call, batch=1) if self.architecture.is_vae else call
        spec = Spec(self.architecture, profile, call, environment, whole_blocks, precision, family.traced)
        spec = self.store.equivalent(spec) or spec
        return replace(Request.of(spec, self.store, self.host, self.device), any_backend=backend == backends.AUTO)

    def build(
        self,
        profile: Profile,
        backend: str = backends.AUTO,
        precision: str = DEFAULT_PRECISION,
        whole_blocks: bool = False,
        call: CallShape | None = None,
    ) -> Job:
        return JOBS.build(self.request(profile, backend, precision, whole_blocks, call), self.host)

    def advice(self) -> str:
        """Return advice on mending Triton, or on installing TensorRT if `auto` would then use it for this model."""
        import torch

        from ..weights.formats import exports, formats_in

        if self.device.type == "cuda" and (problem := triton_setup.problem()):
            return problem
        if self.device.type != "cuda" or not (problem := backends.tensorrt_problem()):
            return ""
        card, architecture = torch.cuda.get_device_capability(self.device), self.architecture
        suits_the_card = card >= backends.least_capability(architecture.dtype) and card != backends.HOPPER
        widens_well = exports(architecture) and all(form.gains_when_widened for form in formats_in(architecture))
        return problem * (suits_the_card and widens_well)

    def being_built(self) -> list[Spec]:
        return [job.request.spec for job in JOBS.pending(self.store)]

    def order(
        self, call: CallShape, backend: str, precision: str, examples: Sequence[Example] = (), wait: bool = False
    ) -> Reason | None:
        """Queue an automatic engine for `call`, and say what came of it. Without `examples` it is a static one."""
        try:
            if examples:
                request = self.request(_to_name(call), backend, precision, call=call)
            elif self.architecture.is_vae:
                request = self.request(self.any_image, backend)
            elif (profile := Profile.around(call)).covers(call):
                request = self.request(profile, backend, precision, call=replace(call, tokens=USUAL_TOKENS))
            else:
                return Code.CANNOT_BUILD(f"engines take prompts of at most {profile.prompt_tokens.max} tokens")
            return self.extend(request.spec, examples, wait, shared=True)
        except TRTBuilderError as error:
            return Code.CANNOT_BUILD(error)

    def extend(
        self, spec: Spec, examples: Sequence[Example], wait: bool = False, shared: bool = False
    ) -> Reason | None:
        """Queue an automatic build, and say what came of it. An engine that is stored gains `examples`.

        If it is `shared`, an equivalent engine that another worker has ordered is built in its place.
        """
        request = replace(
            Request.of(spec, self.store, self.host, self.device), automatic=True, examples=tuple(examples)
        )
        if cause := JOBS.unsupported(request):
            return Code.CANNOT_BUILD(cause)
        if failure := JOBS.failure(request):
            return Code.BUILD_FAILED(failure, self.host.builder)
        if len([each for each in self.being_built() if each != spec]) >= MAX_PENDING_BUILDS:
            return Code.BUILD_QUEUED()
        if shared:
            return self.extend(*self.store.agree_on(spec, examples), wait)
        try:
            job = JOBS.build(request, self.host)
            if wait:
                job.wait(lambda job: self.host.raise_if_cancelled())
        except TRTBuilderError as error:
            return Code.CANNOT_BUILD(error)
        return Code.BEING_BUILT(job.name) if job.is_pending else None

    def tune_if_needed(self, engine: Manifest) -> Job | None:
        return JOBS.tune_if_needed(engine, Request.of(engine.spec, self.store, self.host, self.device), self.host)

    def before_image(self) -> None:
        from ..cuda.timing import now

        JOBS.pause_for_tuning(lambda: now(self.device), self.host.raise_if_cancelled)

    def note_time(self, call: CallShape, seconds: float) -> None:
        demand.note(self.architecture, call, seconds)


def _to_name(call: CallShape) -> Profile:
    """Return the profile that names an engine which takes any size, also one that no profile can have."""
    try:
        return Profile.around(call)
    except BadProfile:
        return Profile.of(1024, 1024)


def spec_to_rebuild(store: Store, name: str) -> Spec:
    if spec := store.spec_of(name):
        return spec
    if name in store.names():
        raise NoEngineFits(f"Nothing tells what {name!r} was built for. Delete it, and build a new engine.")
    raise NoEngineFits(f"There is no engine named {name!r} in {store.home}. Pick one from the list.")


def why_not_tunable(spec: Spec, host_name: str, device: "torch.device") -> str | None:
    if spec.architecture.host != host_name:
        return f"It is for {spec.architecture.host}. Tune it there."
    return backends.mismatch(spec, device) if is_tunable(spec) else "It has one plan for each part, and no choice."


def tune_now(store: Store, name: str, host_name: str, host: Host, device: "torch.device") -> Job:
    spec = spec_to_rebuild(store, name)
    problem = None if store.find_intact(name) else "It is damaged. Rebuild it."
    if problem := problem or why_not_tunable(spec, host_name, device):
        raise NoEngineFits(f"{name} cannot be tuned. {problem}")
    return JOBS.tune_now(Request.of(spec, store, host, device), host)


def rebuild(store: Store, name: str, host_name: str, host: Host, device: "torch.device") -> Job:
    """Build an engine anew, for this machine. It stays in use until the new one is stored."""
    spec = spec_to_rebuild(store, name)
    if spec.architecture.host != host_name:
        raise NoEngineFits(f"{name} is for {spec.architecture.host}. Rebuild it there.")
    check_precision_for(spec.architecture, spec.precision, device)
    try:
        environment = backends.environment(spec.environment.backend, device, spec.architecture.dtype)
    except BackendUnavailable:
        environment = backends.environment(backends.AUTO, device, spec.architecture.dtype)
    # An engine from another card would become one that `auto` passes over, which nobody has asked for.
    if backends.has_hopper_fault(environment) and not (
        spec.whole_blocks or spec.environment.device == environment.device
    ):
        environment = backends.environment(backends.AUTO, device, spec.architecture.dtype)
    request = Request.of(replace(spec, environment=environment), store, host, device)
    return JOBS.build(replace(request, again=True, former=name, any_backend=True), host)
