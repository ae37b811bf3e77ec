"""ConvRot's rotation as a step of Inductor's own kernels, so that a norm, the rotation and the rounding are one.

Inductor runs a sort along whole rows, in order, and fuses it with its neighbours. So the rotation poses as a sort.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V, ops

from .rotation_tiles import SQUARE

_MARK = "trt_builder rotate "


class _Rotation(ir.Sort):
    """The rotation in Inductor's IR. `output_index` is the length of its groups."""

    def store_reduction(self, output_name: Any, indexer: Any, vars: Any, reduction_vars: Any) -> Any:
        index, request = self.reindex(vars, reduction_vars), f"{self.output_index}, {triton_type(self.dtypes[0])}"
        # A new operation would need a rule in each of Inductor's analyses. This one has them all.
        result = ops.inline_asm_elementwise(self.inner_fn(index), asm=_MARK + request, dtype=torch.float32)
        return ops.store(output_name or "unnamed", indexer(index), result)


def is_rotation(node: Any) -> bool:
    return isinstance(getattr(node.node, "data", None), _Rotation)


@contextmanager
def rotating(source: Callable[[], str]) -> Iterator[None]:
    """Let Inductor compile the operators `rotated` and `stored`. `source` gives the Triton code of `rotate`."""

    def emit(*inputs: Any, asm: str, **rest: Any) -> Any:
        if asm.startswith(_MARK):
            return _call(source(), inputs[0], asm.removeprefix(_MARK))
        return usual(*inputs, asm=asm, **rest)

    ours, usual = torch.ops.trt_builder, TritonKernelOverrides.inline_asm_elementwise
    with (
        mock.patch.object(TritonKernelOverrides, "inline_asm_elementwise", staticmethod(emit)),
        mock.patch.object(TritonKernelOverrides, "sigmoid", staticmethod(_sigmoid)),
        mock.patch.dict(lowering.lowerings, {ours.rotated.default: _rotated, ours.stored.default: _stored}),
    ):
        yield


def _rotated(x: Any, group: int) -> Any:
    size, load = list(x.get_size()), x.make_loader()
    given: Any = {"size": size, "ranges": size[:-1], "sort_ranges": size[-1:], "reindex": lambda row, at: [*row, *at]}
    given |= {"dtypes": (x.get_dtype(),), "inner_fn": load, "inner_fns": (load,), "output_index": group}
    given |= {"stable": False, "descending": False, "reduction_hint": ir.ReductionHint.INNER}
    return _stored(ir.TensorBox.create(_Rotation(device=x.get_device(), dtype=torch.float32, **given)))


def _stored(x: Any) -> Any:
    x.realize()
    return x


def _sigmoid(x: Any) -> str:
    """Emit a sigmoid in approximate instructions. Triton's own spends eight on denormal numbers."""

    def instruction(name: str, of: str) -> str:
        return f"tl.inline_asm_elementwise('{name}.approx.ftz.f32 $0, $1;', '=f,f', [{of}], tl.float32, True, 1)"

    if V.graph.get_current_device_or_throw().type != "cuda" or x.dtype != torch.float32:
        return f"tl.sigmoid({x})"
    return instruction("rcp", "1.0 + " + instruction("ex2", f"{x} * {-1 / math.log(2)}"))


def _call(source: str, values: Any, request: str) -> str:
    source = source.replace("def rotate", "def {name}")
    *_, row = trees = V.kernel.range_trees
    if row.numel % SQUARE:  # Beyond its end there may be NaN, which a product would spread over its last square.
        values = f"tl.where({' & '.join(f'{tree.prefix}mask' for tree in trees)}, {values}, 0.0)"
    values = f"tl.broadcast_to({values}, {V.kernel.dense_size_str()})"
    return f"{V.kernel.helper_functions.add(source, base_name='rotate')}({values}, {request})"
