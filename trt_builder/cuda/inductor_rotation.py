"""ConvRot's rotation as a step of Inductor's own kernels, so that a norm, the rotation and the rounding are one.

Inductor runs a sort along whole rows, in order, and fuses it with its neighbours. So the rotation poses as a sort.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V, ops

from .operators import define

_MARK = "trt_builder rotate "

define("rotated(Tensor x, int group) -> Tensor", None, lambda x, group: x.new_empty(x.shape, dtype=torch.float32))
ROTATED = torch.ops.trt_builder.rotated.default


class _Rotation(ir.Sort):
    """`output_index` is the length of its groups."""

    def store_reduction(self, output_name: Any, indexer: Any, vars: Any, reduction_vars: Any) -> Any:
        index, request = self.reindex(vars, reduction_vars), f"{self.output_index}, {triton_type(self.dtypes[0])}"
        # A new operation would need a rule in each of Inductor's analyses. This one has them all.
        result = ops.inline_asm_elementwise(self.inner_fn(index), asm=_MARK + request, dtype=torch.float32)
        return ops.store(output_name or "unnamed", indexer(index), result)


def is_rotation(node: Any) -> bool:
    return isinstance(getattr(node.node, "data", None), _Rotation)


@contextmanager
def rotating() -> Iterator[None]:
    """Meanwhile, Inductor compiles `ROTATED`."""

    def emit(*inputs: Any, asm: str, **rest: Any) -> Any:
        return _call(inputs[0], asm.removeprefix(_MARK)) if asm.startswith(_MARK) else usual(*inputs, asm=asm, **rest)

    usual = TritonKernelOverrides.inline_asm_elementwise
    with (
        mock.patch.object(TritonKernelOverrides, "inline_asm_elementwise", staticmethod(emit)),
        mock.patch.dict(lowering.lowerings, {ROTATED: _lower}),
    ):
        yield


def _lower(x: Any, group: int) -> Any:
    size, load = list(x.get_size()), x.make_loader()
    given: Any = {"size": size, "ranges": size[:-1], "sort_ranges": size[-1:], "reindex": lambda row, at: [*row, *at]}
    given |= {"dtypes": (x.get_dtype(),), "inner_fn": load, "inner_fns": (load,), "output_index": group}
    given |= {"stable": False, "descending": False, "reduction_hint": ir.ReductionHint.INNER}
    result = ir.TensorBox.create(_Rotation(device=x.get_device(), dtype=torch.float32, **given))
    result.realize()
    return result


def _call(values: Any, request: str) -> str:
    from ..kernels.int8 import rotate

    source = inspect.getsource(rotate.fn).replace("def rotate", "def {name}")
    # Beyond a row's end there may be NaN, which a product would spread over its square.
    inside = " & ".join(f"{tree.prefix}mask" for tree in V.kernel.range_trees)
    return f"{V.kernel.helper_functions.add(source, base_name='rotate')}(tl.where({inside}, {values}, 0.0), {request})"
