"""What the workers do."""

import functools
import importlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ... import backends
from ...backends import inductor, tensorrt
from ...backends.attention.lossy import HOSTS, USUAL_SPARSITIES
from ...backends.registry import TACTICS
from ...backends.tactic import SPARSE, InputRanges
from ...core.errors import BuildFailed, summary
from ...core.open_sizes import Symbols
from ...cuda.cuda_driver import shrink_context
from ...graph.block import Step
from ...graph.call_outs import CallOut
from ...graph.part import Part, TracedPart, WeightFree
from ...models import FAMILIES
from ...runtime.block.attention import Attention
from ...store import partial
from ...store.files import sealed, write_atomically
from ...store.manifest import Choice, PlanRecord, Shapes
from ...store.staging import StagingDir
from ...weights import merging
from ...weights.seeded import on_meta
from ..factory import factory_for
from .request import Request, starts_on_inductor
from .sharing import built_once

_networks: dict[str, nn.Module] = {}


def warm_up(request: Request, on_device: bool) -> None:
    if not on_device:
        _block(request, "")
        importlib.import_module("..export", __package__)
    elif request.device != "cpu":
        torch.cuda.set_device(request.device)
        torch.cuda.synchronize()
        shrink_context()
        if request.spec.environment.backend == backends.TENSORRT:
            tensorrt.builder()
        if starts_on_inductor(request.spec):  # The build process is still tracing.
            _block(request, "")
            if not request.spec.architecture.is_image_vae:
                inductor.warm_up(torch.device(request.device))


def export(request: Request, target: Path, path: str, part: Part, shapes: Shapes, varying: Any = None) -> None:
    from ..export import export_part

    block = _block(request, path)
    try:
        with _tracing(request):
            graph = export_part(request.spec.architecture, block, part, shapes, varying)
    except Exception as error:
        raise BuildFailed(f"It could not be exported ({summary(error.__cause__ or error)}).") from error
    write_atomically(target, graph)
    with partial.keeping(Path(request.home), request.spec.name) as kept:
        write_atomically(kept.folder / target.name, sealed(graph))


@built_once
def build_plan(
    request: Request, staging: StagingDir, key: str, graph: Path, ranges: InputRanges, operands: Shapes
) -> PlanRecord:
    backend, device = TACTICS[request.spec.environment.backend], torch.device(request.device)
    assert backend.build and backend.load
    plan = backend.build(graph.read_bytes(), ranges, device, staging.folder)
    loaded = backend.load(plan, None, device)
    loaded.kernel(operands)  # TensorRT-RTX compiles its kernels now, and the cache keeps them.
    cache = loaded.cache()
    return PlanRecord(key, staging.add(plan, ".plan"), staging.add(cache, ".cache") if cache else None)


@built_once
def compile_part(
    request: Request, staging: StagingDir, key: str, part: Part, choice: Choice, tactic: str
) -> PlanRecord:
    from ..passes import run_passes

    architecture, make = request.spec.architecture, TACTICS[tactic].compile
    assert make is not None
    block = _block(request, choice.block)
    dtypes = part.dtypes_of(len(choice.usual), getattr(torch, architecture.dtype))
    dtypes += [weight.dtype for weight in part.weights(block).values()]
    shapes, symbols, empty = choice.usual, None, torch.empty
    if isinstance(part, TracedPart) and not choice.exact:
        from ...cuda.symbolic import SymbolicSizes

        symbols = SymbolicSizes()
        shapes, empty = part.with_symbols(choice.low, choice.usual, choice.high, symbols.size), symbols.empty  # type: ignore[assignment]
    shapes = part.operand_shapes(block, shapes)
    operands = [empty(shape, dtype=own, device=request.device) for shape, own in zip(shapes, dtypes, strict=True)]
    try:
        with _tracing(request), symbols.compiling() if symbols else nullcontext():
            plan = make(WeightFree(part, block), operands, functools.partial(run_passes, tactic=tactic))
        constraints = symbols.constraints(shapes[: len(choice.usual)]) if symbols else ""
    except Exception as error:  # Inductor's own errors hold frames, and so cannot leave a worker.
        raise BuildFailed(f"{tactic.capitalize()} could not compile it ({summary(error)}).") from error
    del operands
    torch.cuda.empty_cache()
    return PlanRecord(key, staging.add(plan, ".plan"), version=str(torch.__version__), constraints=constraints)


def compile_kernels(request: Request, part: Part | None, choice: Choice, tactic: str) -> None:
    """Fill Triton's cache, side by side with the other workers."""
    if request.device != "cpu":
        architecture, block = request.spec.architecture, _block(request, choice.block)
        TACTICS[tactic].compile_kernels(part, block, choice, getattr(torch, architecture.dtype))


def compile_attention(request: Request, steps: list[tuple[Step, Symbols]], tactic: str) -> None:
    """Fill Triton's cache with the kernels that a tactic needs for some attentions. Meta tensors run nothing."""
    own = TACTICS[tactic]
    for step, symbols in steps if request.device != "cpu" else ():
        attention = Attention(cast(CallOut, step.what), step.inputs(symbols, on_meta))
        if own.approximate is None or tactic in HOSTS.values():
            attention.tensors()
        else:
            for sparsity in USUAL_SPARSITIES if own.method == SPARSE else [None]:
                own.attend_to(attention.given, sparsity)


def compile_merging(request: Request) -> None:
    """Fill Triton's cache with the kernels that merge LoRAs into this model's weights."""
    merging.compile_for(request.spec.architecture)


def _block(request: Request, path: str) -> nn.Module:
    architecture = request.spec.architecture
    if architecture.id not in _networks:
        network = factory_for(architecture.host, request.host_settings).network(architecture)
        _networks[architecture.id] = FAMILIES[architecture.family].prepare(network, request.spec)
    return _networks[architecture.id].get_submodule(path)


def _tracing(request: Request) -> Any:
    return factory_for(request.spec.architecture.host, request.host_settings).host().tracing()
