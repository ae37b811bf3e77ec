"""ONNX Runtime. It runs the graphs that TensorRT is given, on the same bound tensors."""

import io
import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.records import dtype_name
from ..cuda.graphs import own_stream
from ..store.manifest import Shapes
from ..weights.formats import operand_of
from .onnxruntime_providers import CPU, CUDA, TENSORRT, provider_for, require_in_use
from .tactic import InputRanges, Kernel, Tactic, of_backend, operand_name

_NOT_IN_NUMPY = {"bfloat16": 16}
"""With ONNX's numbers for them."""
# The cache of a plan that does not say was built with this.
_UNLESS_STORED = {"trt_fp16_enable": True}


def build(graph: bytes, ranges: InputRanges, device: torch.device, folder: Path) -> bytes:
    """Return a plan, which is plain ONNX. For the TensorRT provider, a line with its options comes first."""
    from .onnx_graph import has_float16, specialise

    if provider_for(device.type) != TENSORRT:
        return specialise(graph, ranges)
    options = profile_options(ranges) | {"trt_fp16_enable": has_float16(graph)}
    return json.dumps(options).encode() + b"\n" + specialise(graph, ranges)


def profile_options(ranges: InputRanges) -> dict[str, str]:
    """Return the options with which the provider builds once for a whole range, and not at each new shape."""
    varying = [index for index, (low, high) in enumerate(zip(ranges.low, ranges.high, strict=True)) if low != high]
    return {
        f"trt_profile_{name}_shapes": ",".join(f"{operand_name(at)}:{'x'.join(map(str, shapes[at]))}" for at in varying)
        for name, shapes in (("min", ranges.low), ("opt", ranges.usual), ("max", ranges.high))
        if varying
    }


class LoadedPlan:
    is_cache_refused = False

    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        import onnxruntime

        self._device, self._provider = device, provider_for(device.type)
        self._engine_cache: tempfile.TemporaryDirectory[str] | None = None
        providers: list[Any] = [CPU]
        if self._provider != CPU:
            with own_stream(device):  # Plans run on this stream and no other.
                stream = torch.cuda.current_stream(device).cuda_stream
            on_card = {"device_id": str(device.index or 0), "user_compute_stream": str(stream)}
            tight = {"arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (CUDA, on_card | tight))
            if self._provider == TENSORRT:
                options, _, plan = plan.partition(b"\n")
                providers.insert(0, (TENSORRT, on_card | _UNLESS_STORED | json.loads(options) | self._unpacked(cache)))
        self._session = onnxruntime.InferenceSession(plan, _session_options(), providers=providers)
        require_in_use(self._session, self._provider)
        self._results = [output.name for output in self._session.get_outputs()]

    def kernel(self, shapes: Shapes) -> Kernel:
        result_shapes: list[list[int]] = []
        types = [output.type.removeprefix("tensor(")[:-1] for output in self._session.get_outputs()]

        def run(operands: Sequence[Tensor]) -> list[Tensor]:
            if not result_shapes:  # Only a run tells them.
                binding = self._run(operands, [])
                if self._provider == CPU:
                    return [torch.from_numpy(result) for result in binding.copy_outputs_to_cpu()]
                result_shapes.extend(result.shape() for result in binding.get_outputs())
            dtypes = [getattr(torch, name) for name in types]
            results = [
                operands[0].new_empty(shape, dtype=own) for shape, own in zip(result_shapes, dtypes, strict=True)
            ]
            self._run(operands, results)
            return results

        return run

    def cache(self) -> bytes | None:
        """Return the engines that the TensorRT provider has built."""
        if self._engine_cache is None:
            return None
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path in sorted(Path(self._engine_cache.name).iterdir()):
                archive.write(path, path.name)
        return packed.getvalue()

    def _unpacked(self, cache: bytes | None) -> dict[str, Any]:
        self._engine_cache = tempfile.TemporaryDirectory(prefix="trt-builder-", ignore_cleanup_errors=True)
        if cache:
            zipfile.ZipFile(io.BytesIO(cache)).extractall(self._engine_cache.name)
        return {"trt_engine_cache_enable": True, "trt_engine_cache_path": self._engine_cache.name}

    def _run(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        binding, place = self._session.io_binding(), (self._device.type, self._device.index or 0)

        def described(tensor: Tensor) -> tuple[Any, ...]:
            dtype = dtype_name(operand_of(tensor).dtype)
            return *place, _NOT_IN_NUMPY.get(dtype, dtype), tuple(tensor.shape), tensor.data_ptr()

        for index, tensor in enumerate(operands):
            binding.bind_input(operand_name(index), *described(tensor))
        for index, name in enumerate(self._results):
            binding.bind_output(name, *(described(results[index]) if results else place))
        with own_stream(self._device):
            self._session.run_with_iobinding(binding)
        return binding


def _session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Dozens of sessions take turns, so none may hold on to cores or memory between its runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = min(torch.get_num_threads(), 4)
    return options


TACTICS = (Tactic("onnxruntime", of_backend("onnxruntime"), build=build, load=LoadedPlan),)
