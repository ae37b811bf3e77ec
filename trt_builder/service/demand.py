"""How much time has gone into the calls that an engine takes. That is what its build or its tuning can cut."""

from ..core.host import Architecture
from ..core.lru import keep_recent
from ..core.profiles import CallShape
from ..store import Spec

_MAX_CALLS = 1024
_seconds: dict[tuple[str, CallShape], float] = {}


def note(architecture: Architecture, call: CallShape, seconds: float) -> None:
    key = architecture.id, call
    keep_recent(_seconds, key, _seconds.get(key, 0.0) + seconds, _MAX_CALLS)


def seconds_for(spec: Spec) -> float:
    return sum(x for (model, call), x in _seconds.copy().items() if model == spec.architecture.id and spec.takes(call))
