"""Building an FX graph from the operators that run on fake tensors."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from ...core.errors import NotCovered
from ...core.open_sizes import LONGEST, allowing_ones, bind
from ...core.reasons import Code
from ...core.tree_spec import tensors_in
from ...cuda.symbolic import SymbolicSizes, current, example_of, expression_of, sympy_of, writable, writes_in_place
from ...graph import operators as ops
from ...graph.block import SizeGuards
from ...store.vocabulary import is_operator
from ...weights.formats import is_plain

_SILENT = ("prim.", "aten.sym_", "aten.is_", "aten._local_scalar_dense")  # The last only gets past a constant.
_PLACEMENT = ("layout", "pin_memory", "non_blocking")


@dataclass(frozen=True, eq=False)
class _OpenSize:
    """A size in a node's arguments, until the trace has ended. Later code may still tie it to others."""

    size: Any


class GraphBuilder:
    def __init__(self) -> None:
        self.symbols, self.graph = SymbolicSizes(), fx.Graph()
        self.block, self.run = self.graph.placeholder("block"), self.graph.placeholder("run")
        self._tensors: dict[fx.Node, Any] = {}
        self._nodes: dict[int, fx.Node] = {}
        self._weights: dict[int, str] = {}
        self._paused = False

    def weight(self, name: str | None, like: Tensor) -> Tensor:
        """Return a fake weight. Without a name, the graph may not read it."""
        fake = self.symbols.empty(like.shape, like.dtype)
        self._weights |= {id(fake): name} if name else {}
        return fake

    def input(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return self.tensor(self.graph.placeholder(f"x{len(self._tensors)}"), shape, dtype)

    def tensor(self, node: fx.Node, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """Return a fake tensor that stands for a node's value."""
        with self.paused():
            fake = current(self.symbols.empty(shape, dtype))
        self._define(node, fake)
        return writable(fake)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(target, *fx.node.map_aggregate((args, kwargs), self._argument))

    def operator(self, target: Callable[..., Tensor], shape: Sequence[Any], *args: Any) -> Tensor:
        """Record one of our operators, whose result has the dtype of its first tensor."""
        return self.tensor(self.call(target, *args), shape, tensors_in(args)[0].dtype)

    def node_of(self, tensor: Tensor) -> fx.Node:
        """Return the node of a tensor that leaves the graph. A weight leaves it as a copy."""
        return self._argument(tensor.clone() if id(tensor) in self._weights else tensor)

    def on_operator(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record an operator of ATen's that has run."""
        name = str(target)
        if self._paused or name.startswith(_SILENT) or not tensors_in([args, kwargs, result]):
            return
        if name.startswith("aten.lift_fresh") and (constant := getattr(result, "constant", None)) is not None:
            if constant.numel() > 1:
                raise NotCovered(Code.UNKNOWN_TENSOR())
            target, args = torch.ops.aten.full.default, (list(constant.shape), result.item())
            kwargs = {"dtype": constant.dtype, "device": constant.device}
        if not is_operator(str(target)) or torch.Tag.nondeterministic_seeded in target.tags or writes_in_place(target):
            raise NotCovered(Code.UNKNOWN_OPERATOR(target))
        node = self.call(target, *args, **{key: each for key, each in kwargs.items() if key not in _PLACEMENT})
        self._define(node, result)
        for at, each in () if isinstance(result, Tensor) else enumerate(result):
            self._define(self.call(operator.getitem, node, at), each)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def guards(self, sizes: Sequence[Any]) -> SizeGuards:
        """Return all that the trace has assumed of `sizes`, which are those that came from outside."""
        shapes, found = [each.shape for each in tensors_in(list(self._tensors.values()))], self.symbols.guards()
        counts = (expression_of(math.prod(shape)) for shape in shapes)
        axes = (expression_of(size) for shape in shapes for size in shape if example_of(size))
        guards = [*map(allowing_ones, found), *(["GreaterThan", size, 1] for size in axes if isinstance(size, list))]
        return SizeGuards(
            own := tuple(map(expression_of, sizes)),
            _distinct(guard for guard in guards if guard is not True),
            _distinct(guard for guard in found if allowing_ones(guard) != guard),
            _distinct(
                ["LessThan", count, LONGEST] for count in counts if not isinstance(count, int) or count > LONGEST
            ),
            bind(own, list(map(example_of, sizes))),
        )

    def module(self) -> fx.GraphModule:
        """Return the finished graph. Open sizes are sympy's expressions, and `meta` has each "shape" and "dtype"."""
        for node in self.graph.nodes:
            given = node.args, node.kwargs
            node.args, node.kwargs = fx.node.map_aggregate(
                given, lambda x: sympy_of(x.size) if type(x) is _OpenSize else x
            )
            if isinstance(value := self._tensors.get(node), Tensor):
                node.meta = {"shape": list(map(sympy_of, value.shape)), "dtype": value.dtype}
            elif value:
                node.meta = {"shapes": [list(map(sympy_of, each.shape)) for each in value]}
        return fx.GraphModule(nn.Module(), self.graph)

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename symbols in the finished graph."""

        def renamed(size: Any) -> Any:
            if not isinstance(size, sympy.Expr):
                return size
            return size.xreplace(
                {x: sympy.Symbol(names.get(x.name, x.name), **x.assumptions0) for x in size.free_symbols}
            )

        for node in self.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), renamed)
            node.meta |= {"shape": list(map(renamed, node.meta["shape"]))} if "shape" in node.meta else {}

    def _define(self, node: fx.Node, value: Any) -> None:
        self._tensors[node], self._nodes[id(value)] = value, node

    def _holds_its_values(self, weight: Tensor) -> bool:
        """Tell whether a cast alone gives a weight's values, as for a table of modulations in FP8."""
        is_scaled = f"{self._weights[id(weight)]}_scale" in self._weights.values()
        return is_plain(weight.dtype) or (weight.is_floating_point() and not is_scaled)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value := current(value)) in self._weights and id(value) not in self._nodes:
                if not self._holds_its_values(value):
                    raise NotCovered(Code.READS_PACKED_WEIGHT())
                self._define(self.call(ops.weight, self.block, self._weights[id(value)]), value)
            if id(value) not in self._nodes:
                raise NotCovered(Code.UNKNOWN_TENSOR())
            return self._nodes[id(value)]
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return _OpenSize(value)
        if not isinstance(value, fx.Node | torch.dtype | torch.memory_format | torch.device | int | float | str | None):
            raise NotCovered(Code.UNKNOWN_OBJECT(type(value).__name__))
        return value


def _distinct(guards: Any) -> tuple[Any, ...]:
    return tuple({str(guard): guard for guard in guards}.values())
