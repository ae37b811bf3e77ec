"""Running a block's own forward on tensors without values, and noting each operator and each call-out."""

import functools
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.records import dtype_name
from ...core.tree_spec import tensors_in
from ...cuda.symbolic import SymbolicSizes, current, example_of, expression_of, writable, writes_in_place
from ...graph.block import FUNCTION, LAYER, OBJECT, OPERATOR, CallOut
from ...graph.complex_numbers import Pairs
from ...graph.hooks import hooked
from ...graph.options import Options
from ...graph.part import LINEAR
from ...graph.signature import Leaves, Opaque, Signature, filled, from_json, join
from ...models.family import lies_under
from ...models.parts import with_weights
from ...models.replica import StoredLinear
from ...models.settings import members_of
from ...store.manifest import Example
from ...store.vocabulary import is_operator
from ...weights.formats import is_plain
from .attention_calls import PREFERRED, AttentionCall
from .reads import Reads

SDPA = f"{FUNCTION} torch.nn.functional:scaled_dot_product_attention"
_MARK = "traced options"
_SILENT = ("prim.", "aten.sym_", "aten.is_")
_PLACEMENT = ("layout", "pin_memory", "non_blocking")


class Untraceable(NotCovered):
    """`layer` is the innermost that was running, if any."""

    def __init__(self, cause: str, layer: str | None) -> None:
        super().__init__(cause)
        self.layer = layer


@dataclass
class Operation:
    """Sizes among its arguments are still PyTorch's symbols, which later code may tie to others."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[int]
    is_view: bool = False
    call: CallOut | None = None


class Recorder:
    def __init__(self, block: nn.Module, example: Example, layers: Mapping[str, str], host: Host, reads: Reads) -> None:
        """`layers` are call-outs beside those of the example, each with its cause."""
        self._block, self._example, self._host, self._reads = block, example, host, reads
        self._layers, self.symbols = {**dict.fromkeys(example.layers, ""), **layers}, SymbolicSizes()
        self._members = members_of(block)
        self.operations: list[Operation] = []
        self.values: list[Tensor] = []
        self.sizes: list[Any] = []
        self._known: dict[int, dict[str, Any]] = {}
        self._writes: dict[int, Any] = {}
        self._objects: list[Any] = []
        self._tables: list[Options] = []
        self._given: Options = {}
        self._paused = False
        self._results: dict[str, deque[Any]] = defaultdict(deque)
        for result in example.results:
            self._results[result.target].append(result)

    def record(self, forward: Callable[..., Any], fixed: Collection[int]) -> None:
        """`forward` takes the block and its arguments. `fixed` has the places of the sizes that stay as they are.

        Sets `result`, `leaves`, `results`, `written` and `returned`, as in `Program`.
        """
        block, signature = self._block, from_json(self._example.arguments)
        weights = {name: self.symbols.empty(own.shape, own.dtype) for name, own in block.named_parameters()}
        # What other code has replaced may have other weights, or none.
        known = {name: weight for name, weight in weights.items() if not lies_under(name, self._example.layers)}
        self._known |= {id(weight): {"weight": name} for name, weight in known.items()}
        layers = (each for each in block.named_modules() if not lies_under(each[0], self._example.layers))
        linear = [f"{LAYER} {path}" for path, layer in layers if isinstance(layer, StoredLinear)]
        targets = dict.fromkeys([*linear, *(f"{LAYER} {path}" for path in self._layers)])
        states = {path: (vars(layer), dict(vars(layer))) for path, layer in block.named_modules()}
        try:
            with (
                with_weights(block, weights),
                hooked(block, targets, self._layer),
                self._host.cutting(self._attention, self._whole_operator),
                self.symbols.watching(self._operator),
                _StandIns(self._scaled_dot_product),
            ):
                sizes = (x if at in fixed else self.symbols.size(x) for at, x in enumerate(self._example.sizes))
                inputs, numbers = self._new(signature, sizes)
                args, kwargs = given = join(signature, inputs, numbers, self._object, self._own_options)
                before = self._state_of(given)
                with self._reads.recording():
                    result = forward(block, *args, **kwargs)
                self._finish(result, inputs)
                if self._state_of(given) != before:
                    raise NotCovered("they keep state in their arguments")
        except Exception as error:
            cause = str(error) if isinstance(error, NotCovered) else _unfollowable(error, self._host.packages)
            raise Untraceable(cause, self._innermost(error)) from error
        finally:
            changed = [path for path, (now, before) in states.items() if _differ(now, before)]
            for now, before in states.values():
                now.clear()
                now.update(before)
        if changed:
            raise Untraceable("they keep state from call to call", changed[0] or None)

    def _state_of(self, arguments: Any) -> Any:
        """Tables are read past their notes, which are for the block's own reads."""

        def entries(table: Options) -> tuple[int, Options] | None:
            return None if type(table) is dict else (0, dict(dict.items(table)))

        leaves = Leaves(self._host.packages, list(self._objects), entries, type(self._block).__module__)
        return leaves.split(arguments), list(map(id, leaves.tensors))

    def _finish(self, result: Any, inputs: list[Tensor]) -> None:
        self.leaves = self._leaves()
        self.result, tensors = self.leaves.split(result), self.leaves.tensors
        self.results = tuple(map(self._number, tensors))
        self.written = tuple((at, now) for at, now in enumerate(map(self._number, inputs)) if now != at)
        self.returned = tuple((at, i) for at, x in enumerate(tensors) for i, given in enumerate(inputs) if x is given)

    def _operator(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = str(operator)
        if self._paused or name.startswith(_SILENT):
            return
        if name.startswith("aten.lift_fresh") and (constant := getattr(result, "constant", None)) is not None:
            if constant.numel() > 1:
                raise NotCovered("they make a tensor from a list")
            name, args = "aten.full.default", (list(constant.shape), result.item())
            kwargs = {"dtype": constant.dtype, "device": constant.device}
        if name == "aten._local_scalar_dense.default":  # Of such a constant. Any other has raised.
            return
        if not tensors_in([args, kwargs, result]):  # As when it promotes two dtypes.
            return
        if name.startswith("aten.split"):
            axis, start = args[2] if len(args) > 2 else 0, 0
            # Of an open axis, ONNX would make a sequence, which TensorRT has not.
            if isinstance(args[0].shape[axis], torch.SymInt) or id(args[0]) in self._writes:
                for piece in result:
                    bounds = start, (start := start + piece.shape[axis])
                    self._operator(torch.ops.aten.slice.Tensor, (args[0], axis, *bounds), {}, piece)
                return
        if name == "aten.slice.Tensor" and (origin := self._origin_of_slice(*args)):
            self._operator(*origin, {}, result)
            return
        if name == "aten.slice_scatter.default" and len(args) == 5:
            self._writes[id(result)] = args
        random = torch.Tag.nondeterministic_seeded in operator.tags
        known = name.startswith(("aten.", "trt_builder.")) and is_operator(name.partition(".")[2])
        if not known or random or writes_in_place(operator):
            raise NotCovered(f"they use an operator that plans do not have ({name})")
        settings = {key: self._encode(each) for key, each in kwargs.items() if key not in _PLACEMENT}
        given, outputs = self._encode(args), [result] if isinstance(result, Tensor) else result
        is_view = (operator.is_view and "full" not in name) or "_unsafe_view" in name
        self.operations.append(
            Operation(name.partition(".")[2], given, settings, list(map(self._add, outputs)), is_view)
        )

    def _origin_of_slice(self, source: Tensor, *place: Any) -> tuple[Any, Any] | None:
        """A tensor whose slices are written in place, and then read apart, need never be put together."""
        if id(source) not in self._writes or len(place) != 3:
            return None
        before, written, axis, *bounds = self._writes[id(source)]
        (start, end), (first, last) = (map(expression_of, each) for each in (place[1:], bounds))
        if place[0] % source.ndim != axis % source.ndim:
            return None
        if (start, end) == (first, last):
            return torch.ops.aten.view.default, (written, list(written.shape))
        known = all(type(each) is int and each >= 0 for each in (start, end, first, last))
        return (torch.ops.aten.slice.Tensor, (before, *place)) if known and (end <= first or last <= start) else None

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (known := self._known.get(id(value))) is None:
                raise NotCovered("they read a tensor that is neither an argument nor a weight")
            if "weight" in known and not is_plain(value.dtype):
                raise NotCovered("they read a quantised weight by themselves")
            return known
        if isinstance(value, list | tuple):
            return list(map(self._encode, value))
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return {"size": value}
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            return {"torch": dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, int | float | str | None):
            return value
        raise NotCovered(f"they give an operator a {type(value).__name__}")

    def _add(self, tensor: Tensor) -> int:
        self._known[id(tensor)] = {"value": len(self.values)}
        self.values.append(tensor)
        return len(self.values) - 1

    def _number(self, tensor: Tensor) -> int:
        known = self._encode(current(tensor))
        return known["value"] if "value" in known else self._number(tensor.clone())

    def _empty(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with self._pausing():
            tensor = current(self.symbols.empty(shape, dtype))
        self._add(tensor)
        return writable(tensor)

    def _new(self, signature: Signature, sizes: Any) -> tuple[list[Tensor], list[Any]]:
        """Tensors and numbers that come from outside the trace."""
        self.sizes += (sizes := list(sizes))
        return filled(signature, sizes, self._empty)

    def _layer(self, target: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        path = target.partition(" ")[2]
        if path in self._layers:
            return self._foreign(target, self._layers[path], *args, **kwargs)
        (x,), layer = args, self._block.get_submodule(path)
        if x.shape[-1] != layer.in_features:
            raise NotCovered("a layer is given another width than it takes")
        given = [path, self._encode(current(x))]
        result = self._empty([*x.shape[:-1], layer.out_features], x.dtype)
        self.operations.append(Operation(LINEAR, given, {}, [len(self.values) - 1]))
        return result

    def _foreign(self, target: str, cause: str, /, *args: Any, **kwargs: Any) -> Any:
        """Its result is like the one in the example. Without one, it is taken to be like the first argument."""
        given = self._leaves()
        given.split((args, kwargs))
        if not self._results[target]:
            like = given.tensors[0]
            return self._call_out(target, args, kwargs, _like(like), like.shape, cause=cause)
        result = self._results[target].popleft()
        signature = from_json(result.signature)
        shapes, numbers = filled(signature, result.sizes, lambda shape, dtype: shape)  # type: ignore[arg-type, return-value]
        sizes = [size for at, shape in enumerate(shapes) for size in self._tied(shape, given.tensors, at)]
        return self._call_out(target, args, kwargs, signature, [*sizes, *map(self.symbols.size, numbers)], cause=cause)

    def _tied(self, shape: Any, given: list[Tensor], place: int) -> list[Any]:
        """An axis that is as long as in an argument is taken to follow it. Each call shows whether it does."""
        alike = [each.shape for each in given if each.ndim == len(shape)]
        alike = alike[place : place + 1] + alike
        found = [next((own[at] for own in alike if example_of(own[at]) == size), None) for at, size in enumerate(shape)]
        return [self.symbols.size(size) if own is None else own for own, size in zip(found, shape, strict=True)]

    def _attention(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call-out that a tactic may replace, unless it has a cause."""
        call, leaves = AttentionCall(function, args, kwargs), self._leaves()
        signature = leaves.split(tuple(call.given[key] for key in "qkv"))
        inputs = join(signature, list(map(call.laid_out, leaves.tensors)), leaves.numbers, self._object)
        q, k, v = (getattr(each, "tensor", each) for each in inputs)
        shape, cause, preferred = call.result_shape(q, k, v), call.obstacle(q, k, v), call.given.get(PREFERRED)
        if preferred is not None and not (id(preferred) in self._members and "function" in vars(preferred)):
            cause = cause or f"it is given a {PREFERRED} of an unknown kind"
        hints = {"heads": call.heads * (not cause), "split_result": call.splits_result, "cause": cause}
        hints["preferred"] = self._members.get(id(preferred), "")
        rest = {key: value for key, value in kwargs.items() if key not in ("q", "k", "v")}
        return self._call_out(f"{FUNCTION} {name}", (*inputs, *args[3:]), rest, _like(q, len(shape)), shape, **hints)

    def _scaled_dot_product(self, *args: Any, **kwargs: Any) -> Any:
        q, v = (args[at] if at < len(args) else kwargs[name] for at, name in ((0, "query"), (2, "value")))
        cause = "the model calls PyTorch's function by itself"
        return self._call_out(SDPA, args, kwargs, _like(q), [*q.shape[:-1], v.shape[-1]], cause=cause)

    def _whole_operator(self, name: str, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call-out to one of the host's operators. Its own shape rule tells the result."""
        with self._pausing():
            result = (leaves := self._leaves()).split(operator(*args, **kwargs))
        cause = "plans do not have that operator"
        return self._call_out(f"{OPERATOR} {name}", args, kwargs, result, leaves.sizes, cause=cause)

    def _call_out(self, target: str, args: Any, kwargs: Any, result: Signature, sizes: Any, **hints: Any) -> Any:
        leaves = self._leaves()
        signature = leaves.split((args, kwargs))
        given = [{"value": self._number(tensor)} for tensor in leaves.tensors]
        tensors, numbers = self._new(result, sizes)
        call = CallOut(target, signature, tuple(leaves.numbers), result, **hints)
        self.operations.append(Operation(target, given, {}, list(map(self._number, tensors)), call=call))
        return join(result, tensors, numbers, self._object)

    def _leaves(self) -> Leaves:
        facts = self._changed_options, type(self._block).__module__, self._members
        return Leaves(self._host.packages, _Closed(self._objects), *facts)

    def _object(self, number: int) -> Opaque:
        while len(self._objects) <= number:
            self._objects.append(Opaque(functools.partial(self._foreign, f"{OBJECT} {len(self._objects)}", "")))
        return self._objects[number]

    def _own_options(self, copy: int, entries: Options) -> Options:
        """A mark shows which of the tables that the block hands on are copies of this one."""
        if not self._tables:
            self._tables.append(self._reads.table(entries | {_MARK: None}))
            self._given = dict(dict.items(self._tables[0]))
        return self._tables[0]

    def _changed_options(self, table: Options) -> tuple[int, Options] | None:
        if not dict.__contains__(table, _MARK):
            return None
        if not any(table is each for each in self._tables):
            self._tables.append(table)
        copy = next(at for at, each in enumerate(self._tables) if each is table)
        return copy, {key: each for key, each in dict.items(table) if self._given.get(key, self) is not each}

    def _innermost(self, error: Exception) -> str | None:
        paths = {id(layer): path for path, layer in self._block.named_modules()}
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "_call_impl")
        return next(filter(None, reversed([paths.get(id(frame.f_locals.get("self"))) for frame in frames])), None)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


class _Closed(list[Any]):
    """The objects of a trace. One that the block has made itself would not be there when the trace runs."""

    def append(self, value: Any) -> None:
        raise NotCovered(f"they hand on a {type(value).__name__}")


class _StandIns(TorchFunctionMode):
    """For complex numbers, and for PyTorch's attention, which would name the kernel of the device that traced it."""

    def __init__(self, call_out: Callable[..., Any]) -> None:
        super().__init__()
        self._call_out = call_out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = {F.scaled_dot_product_attention: self._call_out, torch.view_as_complex: Pairs}
        return ours.get(func, func)(*args, **(kwargs or {}))


def _like(tensor: Tensor, rank: int | None = None) -> Signature:
    return "tensor", tensor.ndim if rank is None else rank, dtype_name(tensor.dtype)


def _unfollowable(error: Exception, packages: tuple[str, ...]) -> str:
    """Name the host's function that has failed, as the end of a sentence."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    hosts = [frame.f_code.co_name for frame in frames if lies_under(str(frame.f_globals.get("__name__")), packages)]
    return f"their {hosts[-1] if hosts else 'code'} cannot be followed without values"


def _differ(now: dict[str, Any], before: dict[str, Any]) -> bool:
    return now.keys() != before.keys() or any(now[key] is not before[key] for key in now)
