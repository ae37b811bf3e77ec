"""Parts compiled by PyTorch's Inductor. Like a TensorRT plan, the result holds no weights and is kept on disk."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..store.manifest import Shapes
from .plan import Kernel


def is_available(device: torch.device) -> bool:
    import torch._inductor
    from torch.utils._triton import has_triton

    return hasattr(torch._inductor, "standalone_compile") and (device.type == "cpu" or has_triton())


def compile_part(function: nn.Module, operands: Sequence[Tensor], folder: Path) -> bytes:
    """Compile for exactly the shapes of `operands`."""
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.inference_mode(False), torch.no_grad():
        examples: list[Any] = [operand.clone() for operand in operands]
        graph = make_fx(function)(*examples)
        options = {"config_patches": {"size_asserts": False, "coordinate_descent_tuning": True}}
        artifact = torch._inductor.standalone_compile(
            graph, examples, dynamic_shapes="from_example_inputs", options=options
        )
        artifact(*examples)  # Triton picks its launch settings on the first run.
    path = folder / "inductor.bin"
    artifact.save(path=str(path), format="binary")
    return path.read_bytes()


class LoadedPlan:
    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        import torch._inductor

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "inductor.bin")
            path.write_bytes(plan)
            self._artifact = torch._inductor.CompiledArtifact.load(path=str(path), format="binary")

    def kernel(self, shapes: Shapes) -> Kernel:
        return lambda operands: self._artifact(*operands)

    def cache(self) -> bytes | None:
        return None
