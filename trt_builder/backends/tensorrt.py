"""Building and running TensorRT plans, RTX or classic."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import BuildFailed, EngineError, NotOnThisCard
from ..core.packages import install_command
from ..cuda.graphs import own_stream
from ..store.manifest import Shapes
from .tactic import InputRanges, Kernel, Tactic, of_backend, operand_name
from .tensorrt_library import is_rtx, library

_DTYPES = {"HALF": torch.float16, "BF16": torch.bfloat16, "FLOAT": torch.float32, "BOOL": torch.bool}
_DTYPES |= {"INT32": torch.int32, "INT64": torch.int64}
_TURING = 7, 5


def builder() -> Any:
    """Return Polygraphy, set up for the TensorRT that is installed."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if is_rtx() else "0"
    from polygraphy import __version__ as version
    from polygraphy.backend import trt as polygraphy
    from polygraphy.logger import G_LOGGER

    # Earlier ones ask for explicit batches, and read settings that TensorRT-RTX and TensorRT 11 lack.
    if tuple(map(int, version.split(".")[:2])) < (0, 50):
        raise BuildFailed(f"Polygraphy {version} is too old. Run: {install_command('--upgrade polygraphy')}")
    G_LOGGER.module_severity = G_LOGGER.ERROR
    return polygraphy


def build(graph: bytes, ranges: InputRanges, device: torch.device, folder: Path) -> bytes:
    """Build a plan, in the build process. Without a GPU, TensorRT-RTX builds for all cards that it lists."""
    polygraphy = builder()
    from polygraphy.exception import PolygraphyException

    from .onnx_graph import for_classic, missing_on_turing, specialise

    on_turing = is_rtx() and device.type == "cuda" and torch.cuda.get_device_capability(device) == _TURING
    if on_turing and (missing := missing_on_turing(graph)):
        raise NotOnThisCard(f"TensorRT-RTX has no {missing} on this card.")
    profile = polygraphy.Profile()
    for index, (low, usual, high) in enumerate(zip(ranges.low, ranges.usual, ranges.high, strict=True)):
        profile.add(operand_name(index), low, usual, high)
    timing_cache = None if is_rtx() else str(folder / "timing.bin")
    graph = specialise(graph, ranges)
    if is_rtx():
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(profiles=[profile], use_gpu=device.type == "cuda")
    else:
        graph, config = for_classic(graph), polygraphy.CreateConfig(profiles=[profile], load_timing_cache=timing_cache)
    try:
        network = polygraphy.network_from_onnx_bytes(graph, strongly_typed=True)
        return bytes(polygraphy.engine_bytes_from_network(network, config, save_timing_cache=timing_cache))
    except PolygraphyException as error:
        raise BuildFailed(f"TensorRT refused the graph: {error}") from error


class LoadedPlan:
    """Owns one deserialised plan. Scratch memory comes from PyTorch's allocator, for one call at a time."""

    is_cache_refused = False

    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        trt = library()
        self.runtime = trt.Runtime(_logger())
        self.engine = _checked(self.runtime.deserialize_cuda_engine(plan), "load a plan")
        self._settings: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # TensorRT-RTX holds a bare pointer to its cache, so the reference must outlive every context.
        self._cache: Any = None
        if is_rtx():
            self._settings = self.engine.create_runtime_config()
            self._settings.set_execution_context_allocation_strategy(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            # Specialising would stall the first image of each size, or change kernels in the middle of it.
            self._settings.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.NONE
            )
            self._cache = self._settings.create_runtime_cache()
            if cache and not self._cache.deserialize(cache):
                self._cache, self.is_cache_refused = self._settings.create_runtime_cache(), True
            _checked(self._settings.set_runtime_cache(self._cache), "use its runtime cache")

    def kernel(self, shapes: Shapes) -> Kernel:
        # One context for each shape: a captured graph may depend on state that a change of shape rewrites.
        context = _checked(self.engine.create_execution_context(self._settings), "prepare a plan")
        return _Kernel(self, context, shapes)

    def cache(self) -> bytes | None:
        return None if self._cache is None else bytes(_checked(self._cache.serialize(), "save its runtime cache"))

    def __del__(self) -> None:
        self._settings = self._cache = self.engine = None  # Each before what it points to.


class _Kernel:
    def __init__(self, plan: LoadedPlan, context: Any, shapes: Shapes) -> None:
        self._context, self._plan = context, plan
        engine = plan.engine
        names = set(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        self._inputs = {name: index for index in range(len(shapes)) if (name := operand_name(index)) in names}
        for name, index in self._inputs.items():
            _checked(context.set_input_shape(name, shapes[index]), f"take shape {shapes[index]} for {name}")
        self._outputs = {
            name: (tuple(context.get_tensor_shape(name)), _DTYPES[engine.get_tensor_dtype(name).name])
            for name in sorted(names - self._inputs.keys(), key=lambda name: (len(name), name))
        }
        bound = engine.device_memory_size_v2
        self._scratch = min(context.update_device_memory_size_for_shapes() or bound, bound)  # 0 may mean an error.

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        context, first = self._context, operands[0]
        inputs = [operands[index] for index in self._inputs.values()]
        outputs = [first.new_empty(shape, dtype=dtype) for shape, dtype in self._outputs.values()]
        for name, tensor in zip([*self._inputs, *self._outputs], [*inputs, *outputs], strict=True):
            _checked(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        if self._scratch:
            scratch = first.new_empty(self._scratch, dtype=torch.uint8)
            context.set_device_memory(scratch.data_ptr(), self._scratch)
        with own_stream(first.device):  # On the default stream, TensorRT waits for the card.
            _checked(context.execute_async_v3(torch.cuda.current_stream(first.device).cuda_stream), "run a plan")
        return outputs

    def __del__(self) -> None:
        self._context = None  # Before its plan.


@functools.cache
def _logger() -> Any:
    return library().Logger(library().Logger.ERROR)


def _checked(result: Any, action: str) -> Any:
    if result is None or result is False:
        raise EngineError(f"TensorRT could not {action}. Its own message is in the console.")
    return result


TACTICS = (Tactic("tensorrt", of_backend("tensorrt"), build=build, load=LoadedPlan, leaks=True),)
