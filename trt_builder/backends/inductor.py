"""Parts compiled by PyTorch's Inductor. Like a TensorRT plan, the result holds no weights and is kept on disk."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.triton_setup import is_installed
from ..cuda import epilogues, split_products, tables  # noqa: F401 - They define operators that plans call.
from ..cuda.torch_api import import_inductors_loader, inductor, sound_launcher
from ..graph.part import Part
from ..kernels.int8_operators import rotation_source
from ..store.manifest import IN_PARTS, Choice, Shapes, Spec
from . import INDUCTOR
from .tactic import Kernel, Tactic

_SETTINGS = {
    # Either would time kernels: while compiling, beside other workers, or at the first run in the host.
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "assert_indirect_indexing": False,  # It would test each element, and a failure would end the host's use of CUDA.
}
_FOR_OPEN_SIZES = {
    "size_asserts": True,  # Without them, PyTorch 2.14's code does not read all open sizes from its inputs.
    # These plans are built while the host samples, so their kernels must not run, and each needs a single variant.
    "triton.autotune_at_compile_time": False,
    "dynamic_scale_rblock": False,
}


def is_available(device: torch.device) -> bool:
    return hasattr(inductor(), "standalone_compile") and (device.type == "cpu" or is_installed())


def suits(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    return is_available(device) and part is not None and (choice.exact or spec.traced) and choice.tactic != IN_PARTS


def _nan_to_num(x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None) -> Tensor:
    """Catch the overflows of float16 in a fused kernel too, where they are still finite float32 values."""
    if x.dtype != torch.float16:
        return NotImplemented
    limit = torch.finfo(x.dtype).max
    bounded = torch.where(x > limit, limit if high is None else high, x)
    return torch.where(x.isnan(), nan or 0.0, torch.where(x < -limit, -limit if low is None else low, bounded))


def _silu(x: Tensor) -> Tensor:
    return (x.float() * x.float().sigmoid()).to(x.dtype)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Return the form with tanh. It is within 0.0005 of the other."""
    wide, slope = x.float(), (8 / math.pi) ** 0.5
    return (wide * (wide * (slope + 0.044715 * slope * wide * wide)).sigmoid()).to(x.dtype)


# A kernel that also normalises or rounds has no time for PyTorch's exact exp, tanh and erf. A sigmoid is quick.
_DECOMPOSITIONS = {torch.ops.aten.nan_to_num.default: _nan_to_num, torch.ops.aten.silu.default: _silu}


def compile_part(
    function: Callable[..., Any],
    operands: Sequence[Tensor],
    run_passes: Callable[[Any], None] = lambda graph: None,
    quick_gelu: bool = False,
) -> bytes:
    """Compile for the shapes of `operands`, whose symbols stay open."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from ..cuda.inductor_rotation import rotating
    from ..cuda.inductor_tiles import own_tiles

    examples: list[Any] = list(operands)
    is_open = any(isinstance(size, torch.SymInt) for operand in operands for size in operand.shape)
    shapes = "from_tracing_context" if is_open else "from_example_inputs"
    with (
        torch.no_grad(),
        own_tiles(),
        rotating(rotation_source),
        sound_launcher(),
        tempfile.TemporaryDirectory() as folder,
    ):
        decompositions: Any = _DECOMPOSITIONS | ({torch.ops.aten.gelu.default: _gelu} if quick_gelu else {})
        graph = make_fx(function, decompositions, tracing_mode="symbolic" if is_open else "fake")(*examples)
        run_passes(graph)
        options = {"config_patches": _SETTINGS | (_FOR_OPEN_SIZES if is_open else {"size_asserts": False})}
        # A graph from Inductor's cache would lack our tiles, and what was assumed of its sizes. Kernels are reused.
        with torch.compiler.config.patch(cache_key_tag=folder):  # type: ignore[attr-defined]
            artifact = inductor().standalone_compile(graph, examples, dynamic_shapes=shapes, options=options)
        path = Path(folder, "inductor.bin")
        artifact.save(path=str(path), format="binary")
        return path.read_bytes()


def warm_up(device: torch.device) -> None:
    """Compile a trivial part, since a process's first compilation takes some ten seconds longer."""
    compile_part(lambda x: (x.softmax(-1),), [torch.empty(2, 64, device=device)])


class LoadedPlan:
    is_cache_refused = False

    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        import_inductors_loader()
        with sound_launcher(), tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "inductor.bin")
            path.write_bytes(plan)
            self._artifact = inductor().CompiledArtifact.load(path=str(path), format="binary")

    def kernel(self, shapes: Shapes) -> Kernel:
        return lambda operands: self._artifact(*operands)

    def cache(self) -> bytes | None:
        return None


TACTICS = (Tactic(INDUCTOR, suits, compile=compile_part, load=LoadedPlan, leaks=True),)
