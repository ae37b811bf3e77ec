"""The description of an engine, as kept in its manifest.json."""

import functools
import json
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.errors import DamagedManifest, NewerFormat
from ..core.host import Architecture
from ..core.precisions import DEFAULT_PRECISION
from ..core.profiles import CallShape, Profile
from ..core.reasons import Code, Reason
from ..core.records import digest, from_plain, optional, stored_as, to_json
from ..core.sources import TRACER
from .validation import require_sound

FORMAT = 1

PYTORCH = "pytorch"
IN_PARTS = "in parts"
ATTENTION = "attention"

TUNER = 2
"""Raise this when the tuner has new tactics to try. Engines that an earlier one tuned are tuned again."""
UNSTEADY = 0
"""In place of `TUNER`, after a tuning during which other programs came and went on the card."""

NEEDS_REBUILD = "It needs a rebuild, which starts by itself when a loader next wants it."
METHOD_KEYWORD = "called by"
"""Among a block's keywords: the method that the host has called, if that is not `forward`."""
_CONSTANT = re.compile(r'\["(bool|int|float|str|size)"[^]]*]')

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Environment:
    """What plans are tied to."""

    backend: str
    library: str
    """The backend's package and version."""
    device: str
    """The card with its compute capability, or "cpu"."""
    platform: str
    cuda: str = optional("")
    """The major release, for TensorRT, whose wheels for two CUDAs have the same version. Empty if not recorded."""

    def suits(self, here: "Environment") -> bool:
        """Tell whether plans that were built with this run `here`."""
        return replace(self, cuda=self.cuda or here.cuda, device=here.device) == here and self._cards == here._cards

    @property
    def _cards(self) -> str:
        """The compute capability. Classic TensorRT's plans also depend on the model of the card, so it has the name."""
        capability = re.search(r" (sm\d+)$", self.device)
        return capability[1] if capability and "tensorrt" not in self.library.split() else self.device

    def __str__(self) -> str:
        return f"{self.library}{f' for CUDA {self.cuda}' if self.cuda else ''} on {self.device} ({self.platform})"


@dataclass(frozen=True)
class Spec:
    """All that was asked of an engine. Equal specs give the same engine."""

    architecture: Architecture
    profile: Profile
    call: CallShape
    """The call that gets plans of its exact shape. Ranged plans serve the rest of the profile."""
    environment: Environment
    whole_blocks: bool = False
    """Run every block whole on the backend, attention included, and do not tune."""
    precision: str = DEFAULT_PRECISION
    traced: bool = optional(False, "block_by_block")
    """Whether its blocks are traced, so that it takes calls of any size."""

    def __post_init__(self) -> None:
        if self.architecture.is_vae:  # An image VAE that was stored with hand-cut parts needs a rebuild.
            object.__setattr__(self, "traced", True)

    @functools.cached_property
    def name(self) -> str:
        label = re.sub(r"[^a-z0-9]+", "", self.architecture.label.lower())
        identity = digest(self.architecture.id, self.profile, self.call, self.environment, self.whole_blocks)
        precision = f"-{self.precision}" * (self.precision != DEFAULT_PRECISION)
        size = f"{self.call.width}x{self.call.height}" + f"x{self.call.frames}" * (self.call.frames > 1)
        label += f"-{size}" * (not self.architecture.is_stage)
        return f"{label}-{self.environment.backend}{precision}-{identity[:8]}"

    @property
    def corners(self) -> tuple[CallShape, CallShape]:
        """The smallest and the largest call."""
        low, high, tokens = self.profile.smallest_call, self.profile.largest_call, self.profile.prompt_tokens
        if not self.traced:
            return low, high
        extras = self.call.extras
        return replace(low, tokens=tokens.min, extras=extras), replace(high, tokens=tokens.max, extras=extras)

    def takes(self, call: CallShape) -> bool:
        """Tell whether the engine serves a call. A batch that is too large runs in slices."""
        return self.traced or self.profile.covers(replace(call, batch=1))

    @property
    def coverage(self) -> str:
        if self.architecture.is_vae or self.architecture.is_stage:
            return "any size"
        return "any size and prompt" if self.traced else str(self.profile)

    def stands_for(self, wanted: "Spec", any_call: bool = False) -> bool:
        """Tell whether this is the wanted engine but for its card's name, and with `any_call` for its usual call."""
        sizes = replace(self, profile=wanted.profile, call=wanted.call) if any_call else self
        suits = self.environment.suits(wanted.environment)
        return suits and replace(sizes, environment=wanted.environment).name == wanted.name

    def is_exact(self, call: CallShape) -> bool:
        return (self.call if self.traced else replace(self.call, tokens=call.tokens)) == call


@dataclass(frozen=True)
class StoredFile:
    sha256: str
    size: int
    suffix: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{64}\.[a-z]+", self.sha256 + self.suffix):
            raise ValueError("a file is not named by its checksum")

    @property
    def name(self) -> str:
        return self.sha256[:32] + self.suffix


@dataclass(frozen=True)
class PlanRecord:
    key: str
    """Equal for plans that compute the same thing on the same machine, so that engines share them."""
    plan: StoredFile
    cache: StoredFile | None = None
    """Kernels that the backend compiled on the first load."""
    version: str | None = None
    """The release of PyTorch that compiled it, for plans that no other release can load."""
    constraints: str = optional("")
    """On its inputs' sizes, as JSON, where the compiler has assumed more of them than their ranges."""

    @property
    def files(self) -> list[StoredFile]:
        return [self.plan, self.cache] if self.cache else [self.plan]


@dataclass(frozen=True)
class Choice:
    """How one part of one kind of block is run, for inputs from `low` to `high`."""

    kind: str
    block: str
    """The path of one block of this kind."""
    part: str
    low: Shapes
    usual: Shapes
    high: Shapes
    count: int
    """How often one network call runs it."""
    tactic: str = stored_as("way", PYTORCH)
    plan: PlanRecord | None = None
    error: float = 0.0
    timings: dict[str, float] = field(default_factory=dict)
    """Milliseconds at the usual shapes, for each tactic that passed the accuracy check."""
    rejected: dict[str, str] = field(default_factory=dict)
    """Why other tactics were not timed."""
    uncompiled: tuple[str, ...] = optional(())
    """Those of them that claimed this part and then failed to compile."""
    heads: int = optional(0)
    """Of a traced attention. Other families tell them."""

    @property
    def key(self) -> tuple[str, str, Shapes, Shapes]:
        """What it is a choice for."""
        return self.kind, self.part, self.low, self.high

    @property
    def exact(self) -> bool:
        return self.low == self.high

    @property
    def title(self) -> str:
        return title_of(self.part)

    def __str__(self) -> str:
        return f"{self.title} of {self.block}"

    def covers(self, shapes: Shapes) -> bool:
        return len(shapes) == len(self.low) and all(
            len(shape) == len(low) and all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
            for low, shape, high in zip(self.low, shapes, self.high, strict=True)
        )


@dataclass(frozen=True)
class Returned:
    """What one call-out gave."""

    target: str
    signature: str
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Example:
    """One call of a block, without any tensor's values."""

    kind: str
    layers: tuple[str, ...]
    """The paths of those that other code has hooked or replaced. Its kind leaves them out."""
    arguments: str
    """Their signature, as JSON."""
    sizes: tuple[int, ...]
    results: tuple[Returned, ...] = ()
    settings: tuple[tuple[str, ...], ...] = optional(())
    """Attributes of its layers, each with its value. In a trace: those that were read, also if they were absent."""
    options: tuple[str, ...] = optional(())
    """In a trace: the names of the options that were read. Its arguments have no others."""
    patches: tuple[str, ...] = optional(())
    """The targets of call-outs for what other code has put around its linear layers, or in place of a method."""

    @property
    def method(self) -> str:
        """The block's method that was called."""
        found = re.search(rf'"{METHOD_KEYWORD}", \["str", "(\w+)"', self.arguments)
        return found[1] if found else "forward"

    @property
    def form(self) -> Hashable:
        return self.kind, self.layers, self.patches, self.arguments

    @functools.cached_property
    def pattern(self) -> Hashable:
        """The call's form, without the values of the constants among its arguments."""
        return self.kind, self.layers, self.patches, _CONSTANT.sub("", self.arguments)

    @property
    def guards(self) -> Hashable:
        """All that a call must share with a trace's example, but for its sizes."""
        return self.form, self.settings, self.options


@dataclass(frozen=True)
class Trace:
    example: Example
    source: dict[str, str]
    """Checksums of the host's code that was traced, by module."""
    kind: str = ""
    """Of the block with all of its layers. The choices for its parts have this one."""
    block: str = ""
    graph: str = stored_as("program", "")
    """Its `BlockGraph`, as JSON."""
    reason: tuple[str, ...] = optional(())
    """Why it has no graph, as `Reason.stored`."""
    made: float = optional(0.0)
    tuned_with: tuple[str, ...] | None = optional(None)
    """As `Manifest.tuned_with`, once its parts are tuned. Each host that shares the engine tunes its own."""

    @functools.cached_property
    def id(self) -> str:
        return digest(self.example, self.source)

    @property
    def is_readable(self) -> bool:
        """Whether this release's tracer has made it. Of any other trace, only the example is used."""
        return self.source.get("") == TRACER


@dataclass(frozen=True)
class Manifest:
    spec: Spec
    choices: tuple[Choice, ...]
    graphs: tuple[str, ...]
    """The ONNX graphs that it was built from. Other profiles reuse them."""
    error: float
    """The largest relative error of a block against float32, on seeded weights."""
    written: float
    speedup: float | None = None
    """Of the blocks over the host's own, both in CUDA graphs. None until the engine is tuned."""
    format: int = FORMAT
    tuner: int = 0
    shares_halves: bool = False
    """It has choices for half of the exact call's batch, up to the first cross-attention."""
    copy_bytes: int = stored_as("fp8_bytes", 0)
    """The VRAM that copies of weights at the engine's precision take."""
    traces: tuple[Trace, ...] = optional(())
    """For a model that runs block by block. An engine gains one for each new way in which a block is called."""
    tuned_with: tuple[str, ...] = optional(())
    """The Triton that worked, and the host's settings of PyTorch. With others, it is tuned again."""
    cache_bytes: int = optional(0)
    """The size of what Inductor and Triton had cached for it when it was stored."""
    fell_back: str = optional("")
    """Why TensorRT could not build it. Its parts then run as on the `torch` backend."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_outdated(self) -> bool:
        """Whether its plans are for blocks that were not traced, or by another tracer."""
        return self.spec.traced and not any(trace.is_readable for trace in self.traces)

    @property
    def plans(self) -> list[PlanRecord]:
        return list({choice.plan.key: choice.plan for choice in self.choices if choice.plan}.values())

    @property
    def files(self) -> set[StoredFile]:
        return {file for plan in self.plans for file in plan.files}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) + self.cache_bytes

    def as_json(self) -> str:
        plain = json.loads(to_json(self))
        return to_json(plain | {"checksum": digest(plain)}, indent=1)

    @classmethod
    def parse(cls, text: bytes) -> "Manifest":
        try:
            plain = json.loads(text)
            if plain["format"] > FORMAT:
                raise NewerFormat(f"Its manifest has format {plain['format']}. Update TRT Builder to use it.")
            if "checksum" in plain and plain.pop("checksum") != digest(plain):
                raise ValueError("its checksum has changed")
            require_sound(manifest := from_plain(cls, plain))
            return manifest
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DamagedManifest(f"Its manifest is damaged ({error}). Build the engine again.") from error


def title_of(part: str) -> str:
    """Return a part's name without the digest of its graph."""
    return re.sub(r"(?<=^part)(\d+)\D.*", r"\1", part)


def vram_cost(engine: Any) -> Reason | None:
    """Return the remark on the copies of weights that a manifest, or its summary, has."""
    size = engine.copy_bytes
    return Code.WEIGHT_COPIES(engine.spec.precision.upper(), f"{size / 2**20:,.0f}") if size else None
