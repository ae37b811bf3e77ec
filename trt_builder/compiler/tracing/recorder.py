"""Running a block's own forward on fake tensors, with call-outs in place of whatever cannot be traced."""

import copy
import functools
import operator
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.reasons import Code, Reason
from ...core.records import dtype_name
from ...cuda.channels_last import dense
from ...cuda.symbolic import example_of
from ...graph import operators as ops
from ...graph.call_outs import FUNCTION, LAYER, METHOD, OBJECT, OPERATOR, WRAPPER, CallOut, hooked
from ...graph.complex_numbers import Pairs
from ...graph.options import Options
from ...graph.part import with_weights
from ...graph.signature import Leaves, Opaque, Signature, filled, from_json, join
from ...models.layers import lies_under
from ...models.replica import StoredLinear
from ...models.settings import is_setting, members_of
from ...models.traced import TracedFamily
from ...store.manifest import Example
from .attention_calls import PREFERRED, AttentionCall
from .channels_last import ChannelsLast
from .graph_builder import GraphBuilder
from .reads import Reads
from .slicing import in_one_slice

SDPA = f"{FUNCTION} torch.nn.functional:scaled_dot_product_attention"
_MARK = "traced options"


class Untraceable(NotCovered):
    """A block cannot be traced. `layer` is the innermost that was running, if any."""

    def __init__(self, reason: Reason, layer: str | None) -> None:
        super().__init__(reason)
        self.layer = layer


class Recorder:
    def __init__(
        self, block: nn.Module, example: Example, layers: Mapping[str, Reason], host: Host, reads: Reads
    ) -> None:
        """`layers` are call-outs beside those of the example, each with its reason."""
        self._block, self._example, self._host, self._reads = block, example, host, reads
        self._layers: dict[str, Reason | None] = {**dict.fromkeys(example.layers), **layers}
        self._members, self.builder = members_of(block), GraphBuilder()
        self.calls: list[CallOut] = []
        self._sizes: list[Any] = []
        self._objects: list[Any] = []
        self._tables: list[Options] = []
        self._given: Options = {}
        self._results: dict[str, deque[Any]] = defaultdict(deque)
        for result in example.results:
            self._results[result.target].append(result)

    def record(self, family: TracedFamily, fixed: Collection[int]) -> None:
        """Trace the example. `fixed` has the places of the sizes that stay as they are.

        Sets `sizes`, `result`, `results`, `numbers`, `written` and `returned`, as in `BlockGraph`.
        """
        block, example, builder = self._block, self._example, self.builder
        # What other code has replaced may have other weights, or none.
        names = {name: None if lies_under(name, example.layers) else name for name, _ in block.named_parameters()}
        weights = {name: builder.weight(names[name], own) for name, own in block.named_parameters()}
        layers = (each for each in block.named_modules() if not lies_under(each[0], example.layers))
        paths = dict.fromkeys([*(path for path, layer in layers if isinstance(layer, StoredLinear)), *self._layers])
        targets = [*(f"{LAYER} {path}" for path in paths), *(x for x in example.patches if x.startswith(METHOD))]
        states = [(path, table, copy.copy(table)) for path, x in block.named_modules() for table in _state_in(x)]
        try:
            with (
                with_weights(block, weights),
                hooked(block, targets, self._layer),
                in_one_slice(block, self._host.packages, family.slice_budgets),
                self._host.intercepting(self._attention, self._whole_operator, self._rotary),
                builder.symbols.watching(builder.on_operator),
                _StandIns(self._scaled_dot_product),
            ):
                self._run(family, [x if at in fixed else builder.symbols.size(x) for at, x in enumerate(example.sizes)])
        except Exception as error:
            reason = error.reason if isinstance(error, NotCovered) else _unfollowable(error, self._host.packages)
            raise Untraceable(reason, self._innermost(error)) from error
        finally:
            changed = [path for path, now, before in states if _ids_in(now) != _ids_in(before)]
            for _, now, before in states:
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(before)
        if changed:
            raise Untraceable(Code.KEEPS_STATE(), changed[0] or None)
        self.sizes = builder.guards(self._sizes)

    def _run(self, family: TracedFamily, sizes: list[Any]) -> None:
        builder, signature, self._sizes = self.builder, from_json(self._example.arguments), list(sizes)
        inputs, numbers = filled(signature, sizes, builder.input)
        args, kwargs = given = join(signature, inputs, numbers, self._object, self._own_options)
        before, first = self._state_of(given), list(map(builder.node_of, inputs))
        with self._reads.recording(), ChannelsLast(builder.operator) if family.channels_last else nullcontext():
            self.result = (leaves := self._leaves()).split(family.forward(self._block, *args, **kwargs))
        if self._state_of(given) != before:
            raise NotCovered(Code.KEEPS_STATE())
        tensors = list(map(dense, leaves.tensors)) if family.channels_last else leaves.tensors
        results = list(map(builder.node_of, tensors))
        written = {at: now for at, now in enumerate(map(builder.node_of, inputs)) if now is not first[at]}
        builder.graph.output(outputs := list(dict.fromkeys([*results, *written.values()])))
        self.results, self.numbers = tuple(map(outputs.index, results)), leaves.numbers
        self.written = tuple((at, outputs.index(now)) for at, now in written.items())
        self.returned = tuple((at, i) for at, x in enumerate(tensors) for i, own in enumerate(inputs) if x is own)

    def _state_of(self, arguments: Any) -> Any:
        """Return what changes if the block keeps state in its arguments. This notes no read of an option."""

        def entries(table: Options) -> tuple[int, Options] | None:
            return None if type(table) is dict else (0, dict(dict.items(table)))

        leaves = Leaves(self._host.packages, list(self._objects), entries, type(self._block).__module__)
        return leaves.split(arguments), list(map(id, leaves.tensors))

    def _layer(self, target: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        kind, _, path = target.partition(" ")
        if kind == METHOD or path in self._layers:
            return self._foreign(target, self._layers.get(path), *args, **kwargs)
        (x,), layer = args, self._block.get_submodule(path)
        if x.shape[-1] != layer.in_features:
            raise NotCovered(Code.OTHER_WIDTH())
        product = self.builder.operator(ops.linear, [*x.shape[:-1], layer.out_features], self.builder.block, path, x)
        # The host's fused paths read some layers' weights by themselves, and so never call what wraps those.
        return self._foreign(wrapper, None, x, product) if self._results[wrapper := f"{WRAPPER} {path}"] else product

    def _foreign(self, target: str, reason: Reason | None, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call to foreign code, whose result is like the example's, or else like its first argument."""
        given, symbols = self._leaves(), self.builder.symbols
        given.split((args, kwargs))
        if not self._results[target]:
            like = given.tensors[0]
            return self._call_out(target, args, kwargs, _like(like), like.shape, reason)
        result = self._results[target].popleft()
        signature = from_json(result.signature)
        shapes, numbers = filled(signature, result.sizes, lambda shape, dtype: shape)  # type: ignore[arg-type, return-value]
        sizes = [size for at, shape in enumerate(shapes) for size in self._tied(shape, given.tensors, at)]
        return self._call_out(target, args, kwargs, signature, [*sizes, *map(symbols.size, numbers)], reason)

    def _tied(self, shape: Any, given: list[Tensor], place: int) -> list[Any]:
        """Return a result's sizes. An axis that is as long as an argument's is taken to follow it, and is guarded."""
        alike = [each.shape for each in given if each.ndim == len(shape)]
        alike = alike[place : place + 1] + alike
        found = [next((own[at] for own in alike if example_of(own[at]) == size), None) for at, size in enumerate(shape)]
        return [self.builder.symbols.size(size) if own is None else own for own, size in zip(found, shape, strict=True)]

    def _attention(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record an attention, or a call-out if only the host's function can compute it."""
        call, leaves = AttentionCall(function, args, kwargs), self._leaves()
        signature = leaves.split(tuple(call.given[key] for key in "qkv"))
        inputs = join(signature, list(map(call.laid_out, leaves.tensors)), leaves.numbers, self._object)
        q, k, v = (getattr(each, "tensor", each) for each in inputs)
        shape, preferred = call.result_shape(q, k, v), call.given.get(PREFERRED)
        reason = call.obstacle(q, k, v, has_options=bool(self._tables))
        if preferred is not None and not (id(preferred) in self._members and "function" in vars(preferred)):
            reason = reason or Code.ATTENTION_ARGUMENT(PREFERRED)
        given = (*inputs, *args[3:]), {key: value for key, value in kwargs.items() if key not in ("q", "k", "v")}
        (leaves := self._leaves()).split(given)
        if call.mask is not None and not (len(leaves.tensors) > 3 and leaves.tensors[3] is call.mask):
            reason = reason or Code.ATTENTION_ARGUMENT("mask")
        hints = {"heads": call.heads * (not reason), "split_result": call.splits_result}
        hints |= {"masked": call.mask is not None, "precise": call.is_precise}
        hints["preferred"] = self._members.get(id(preferred), "")  # type: ignore[assignment]
        return self._call_out(f"{FUNCTION} {name}", *given, _like(q, len(shape)), shape, reason, **hints)

    def _rotary(self, result: Tensor, *given: Any) -> Tensor:
        return self.builder.operator(ops.rotary, result.shape, result, *given)

    def _scaled_dot_product(self, *args: Any, **kwargs: Any) -> Any:
        q, v = (args[at] if at < len(args) else kwargs[name] for at, name in ((0, "query"), (2, "value")))
        return self._call_out(SDPA, args, kwargs, _like(q), [*q.shape[:-1], v.shape[-1]], Code.DIRECT_ATTENTION())

    def _whole_operator(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record one of the host's operators: as ours, or as a call-out whose own shape rule tells the result."""
        match args:
            case q, k, v, window, [False, False, False], float(scale) if name.endswith(".na3d"):
                return self.builder.operator(ops.neighbourhood, q.shape, q, k, v, list(window), scale)
        with self.builder.paused():
            result = (leaves := self._leaves()).split(function(*args, **kwargs))
        reason = Code.UNKNOWN_OPERATOR(name.rpartition(".")[2])
        return self._call_out(f"{OPERATOR} {name}", args, kwargs, result, leaves.sizes, reason)

    def _call_out(
        self, target: str, args: Any, kwargs: Any, result: Signature, sizes: Any, reason: Reason | None, **hints: Any
    ) -> Any:
        builder, leaves = self.builder, self._leaves()
        call = CallOut(target, leaves.split((args, kwargs)), result, cause=reason.stored if reason else (), **hints)
        given = builder.run, len(self.calls), list(map(builder.node_of, leaves.tensors)), leaves.numbers
        node = builder.call(ops.attention if call.heads else ops.call_out, *given)
        node.meta["heads"] = call.heads
        self.calls.append(call)
        self._sizes += sizes

        def tensor(shape: Any, dtype: torch.dtype) -> Tensor:
            return builder.tensor(builder.call(operator.getitem, node, len(node.users)), shape, dtype)

        return join(result, *filled(result, sizes, tensor), self._object)

    def _leaves(self) -> Leaves:
        facts = self._changed_options, type(self._block).__module__, self._members
        return Leaves(self._host.packages, _Closed(self._objects), *facts)

    def _object(self, number: int) -> Opaque:
        while len(self._objects) <= number:
            self._objects.append(Opaque(functools.partial(self._foreign, f"{OBJECT} {len(self._objects)}", None)))
        return self._objects[number]

    def _own_options(self, copy: int, entries: Options) -> Options:
        """Return the traced table of options. A mark shows which tables that the block hands on are its copies."""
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


class _Closed(list[Any]):
    """The objects of a trace. One that the block has made itself would not be there when the trace runs."""

    def append(self, value: Any) -> None:
        raise NotCovered(Code.UNKNOWN_OBJECT(type(value).__name__))


class _StandIns(TorchFunctionMode):
    """Stand-ins for complex numbers, and for PyTorch's attention, which would name the tracing device's kernel."""

    def __init__(self, call_out: Callable[..., Any]) -> None:
        super().__init__()
        self._call_out = call_out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = {F.scaled_dot_product_attention: self._call_out, torch.view_as_complex: Pairs}
        return ours.get(func, func)(*args, **(kwargs or {}))


def _like(tensor: Tensor, rank: int | None = None) -> Signature:
    return "tensor", tensor.ndim if rank is None else rank, dtype_name(tensor.dtype)


def _unfollowable(error: Exception, packages: tuple[str, ...]) -> Reason:
    """Return a reason that names the host's function that has failed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    hosts = [frame.f_code.co_name for frame in frames if lies_under(str(frame.f_globals.get("__name__")), packages)]
    return Code.NEEDS_VALUES(hosts[-1] if hosts else "code")


def _state_in(layer: nn.Module) -> list[Any]:
    """Return a layer's attributes, and the lists and tables among its settings."""
    own = (value for name, value in vars(layer).items() if is_setting(layer, name))
    return [vars(layer), *(value for value in own if type(value) in (dict, list))]


def _ids_in(state: Any) -> Any:
    return {key: id(value) for key, value in state.items()} if isinstance(state, dict) else list(map(id, state))
