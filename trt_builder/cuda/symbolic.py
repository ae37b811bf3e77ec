"""Tensors without values whose sizes are symbols, and watching the operators that code runs on them."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.open_sizes import Expression, allowing_ones, from_sympy

logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It logs what it then raises.


class SymbolicSizes:
    """Makes symbols, and collects all that code then assumes of them."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self._mode, self._count = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True), 0

    def size(self, example: int) -> Any:
        """Return a new symbol. PyTorch takes each to be at least 2, so smaller sizes stay as they are."""
        if example < 2:
            return example
        self._count += 1
        source = LocalSource(f"size{self._count}")
        symbol = self._shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=example, source=source)

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
        with self._mode:
            return torch.empty(list(shape), dtype=dtype, device=device)

    def guards(self) -> list[Expression]:
        found = dict.fromkeys(self._shapes.replace(guard.expr) for guard in self._shapes.guards)
        return [each for each in map(from_sympy, found) if each is not True]

    def constraints(self, shapes: Sequence[Sequence[Any]]) -> str:
        """Return all that has been assumed of tensors with these shapes, as the JSON of `Constraints`."""
        guards = [guard for guard in map(allowing_ones, self.guards()) if guard is not True]
        return json.dumps([[expression_of(size) for shape in shapes for size in shape], guards])

    def compiling(self) -> Any:
        """Meanwhile, Inductor keeps these symbols open."""
        return tracing(TracingContext(self._mode))

    @contextmanager
    def watching(self, on_operator: Callable[[Any, Any, Any, Any], None]) -> Iterator[None]:
        """Call `on_operator(operator, args, kwargs, result)` for each. It sees no write into `writable` tensors."""

        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = func(*args, **(kwargs or {}))
                on_operator(func, args, kwargs or {}, result)
                return result

        with torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher(), self._mode, Watching():
            torch._enable_functionalization(reapply_views=True)
            try:
                yield
            finally:
                torch._disable_functionalization()


def writable(tensor: Tensor) -> Tensor:
    return torch._to_functional_tensor(tensor)


def current(tensor: Tensor) -> Tensor:
    """Return the plain tensor that has all writes so far. It is another one after each."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def sympy_of(size: Any) -> Any:
    """Return a size as a sympy expression, or as a number if the trace has fixed it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    return size.node.expr if size.node.expr.free_symbols else from_sympy(size.node.expr)


def expression_of(size: Any) -> Expression:
    return from_sympy(sympy_of(size))


def example_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def writes_in_place(operator: Any) -> bool:
    return getattr(operator, "default", operator)._schema.is_mutable
