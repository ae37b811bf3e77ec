"""The registry of tactics. Each is defined in a file here."""

from ..core.errors import BackendUnavailable
from . import inductor, onnxruntime, pytorch, tensorrt, triton
from .tactic import Tactic

TACTICS = {each.name: each for module in (inductor, tensorrt, onnxruntime, triton, pytorch) for each in module.TACTICS}


def tactic_named(name: str) -> Tactic:
    if name not in TACTICS:
        raise BackendUnavailable(f"This version of TRT Builder has no tactic called {name!r}. Update it.")
    return TACTICS[name]
