"""What the build process is told. It gets no weights."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...backends import ONNXRUNTIME, TENSORRT, TORCH
from ...core.host import Host
from ...core.sources import TRACER
from ...store import Spec, Store
from ...store.manifest import Example

if TYPE_CHECKING:
    import torch

BUILD, TUNE, TRY_TRITON = "build", "tune", "try Triton"
WAITING_FOR_A_TURN = "waiting for a gap between images"
"""The tuner's stage between compiling and timing."""


@dataclass(frozen=True)
class Request:
    spec: Spec
    home: str
    device: str
    host_settings: dict[str, str]
    again: bool = False
    """Build it though the store has it, and reuse none of the store's plans or graphs."""
    tune_again: bool = False
    """Tune it though it is tuned."""
    former: str = ""
    """The engine whose traces a rebuild makes again. On another machine, it has another name."""
    automatic: bool = False
    """A loader ordered it, not the user, so the store may evict it."""
    examples: tuple[Example, ...] = ()
    """Calls of blocks to trace. An engine that is stored gains them."""
    conditions: tuple[str, ...] = ()
    """In the host: see `Manifest.tuned_with`."""
    any_backend: bool = False
    """The user has left the backend to us."""
    fell_back: str = ""
    """See `Manifest.fell_back`."""
    tracer: str = TRACER
    """The host's, which must be able to read what the build process traces."""

    @classmethod
    def of(cls, spec: Spec, store: Store, host: Host, device: "torch.device") -> "Request":
        from ...backends.conditions import present

        return cls(spec, str(store.home), str(device), host.settings, conditions=present(device.type == "cuda"))

    @property
    def may_fall_back(self) -> bool:
        on_tensorrt = self.spec.environment.backend == TENSORRT and not (self.spec.whole_blocks or self.fell_back)
        return on_tensorrt and (self.any_backend or self.automatic)

    def on_torch(self) -> "Request":
        environment = replace(self.spec.environment, backend=TORCH, library=TORCH, cuda="")
        return replace(self, spec=replace(self.spec, environment=environment))


def is_tunable(spec: Spec) -> bool:
    """Tell whether the tuner takes an engine. ONNX Runtime's plans are there to be run, not to be fast."""
    return spec.environment.backend != ONNXRUNTIME and not spec.whole_blocks


def starts_on_inductor(spec: Spec) -> bool:
    """Tell whether the first build compiles without the backend. Else a traced engine would wait for the tuner."""
    from ...weights.formats import exports, formats_in

    if not spec.traced:
        return False
    if not exports(spec.architecture):
        return True
    if spec.environment.backend == TENSORRT:  # Its plans widen all weights.
        return not all(form.gains_when_widened for form in formats_in(spec.architecture))
    return spec.environment.backend == TORCH
