"""A block on the host's own kernels as a segment, for which a CUDA graph is the whole gain."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCovered
from ..core.reasons import Code
from ..core.tree_spec import tensors_in
from ..cuda.torch_api import tree_map_only, with_tensors
from ..models import accuracy
from ..models.layers import own_forward
from .binding import Binding
from .executor import Function, Outputs, Segment


class HostBlock(Segment):
    reference_first = True

    def __init__(self, binding: Binding, args: Any, kwargs: Any, variant: Hashable) -> None:
        self._given, inputs = (args, kwargs), tensors_in([args, kwargs])
        if not inputs:
            raise NotCovered(Code.NO_TENSOR())
        form = variant, repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), self._given))
        super().__init__(binding, binding.lease(), inputs, form, None)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        block, install = self.binding.root, self.lease.installer()
        tree = tree_map_only(Tensor, lambda tensor: torch.empty(0), self._given)

        def run(*given: Tensor) -> Outputs:
            args, kwargs = with_tensors(tree, given)
            with install():
                return tensors_in(own_forward(block, *args, **kwargs))

        return run

    def reference(self) -> Any:
        result = self._forward(*with_tensors(self._given, copies := [each.clone() for each in self.inputs]))
        if not all(map(torch.equal, copies, self.inputs)):
            raise NotCovered(Code.WRITES_INPUTS())
        return result

    def check(self, outputs: Outputs, reference: Any) -> Any:
        def truth() -> list[Tensor]:
            return tensors_in(accuracy.in_float32(self._forward, *self._given))

        accuracy.require_of_each(outputs, tensors_in(reference), truth, accuracy.LIMIT)
        return tree_map_only(Tensor, lambda tensor: torch.empty(0), reference)

    def result(self, outputs: Outputs, checked: Any) -> Any:
        return with_tensors(checked, [each.clone() for each in outputs])

    def in_pytorch(self) -> Any:
        return self._forward(*self._given)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        return own_forward(self.binding.root, *args, **kwargs)
