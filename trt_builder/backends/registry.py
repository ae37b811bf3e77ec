"""The registry of tactics. Each is defined in a file here."""

from ..core.errors import BackendUnavailable
from . import inductor, int8, onnxruntime, pytorch, tensorrt, triton
from .attention import lossy, sdpa
from .tactic import Tactic

_MODULES = inductor, int8, tensorrt, onnxruntime, triton, lossy, sdpa, pytorch
TACTICS = {each.name: each for module in _MODULES for each in module.TACTICS}


def tactic_named(name: str) -> Tactic:
    if name not in TACTICS:
        raise BackendUnavailable(f"This version of TRT Builder has no tactic called {name!r}. Update it.")
    return TACTICS[name]
