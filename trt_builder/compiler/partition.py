"""Splitting a block's graph at its attentions and call-outs. Each stretch between two becomes a part."""

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from ..core.errors import NotCovered
from ..core.open_sizes import Expression, evaluate, from_sympy, renamed, symbols_in
from ..core.reasons import Code
from ..core.records import digest, dtype_name
from ..graph import operators as ops
from ..graph.block import Subgraph
from ..graph.serialization import Nodes, is_view, save


def partition(module: fx.GraphModule, block: nn.Module) -> tuple[Nodes, dict[str, Subgraph], tuple[int, ...]]:
    """Return the outer graph, its parts by name, and the places of the block's tensors that it reads."""
    stages = _assign_stages(module.graph)
    split = split_module(module, module, stages.__getitem__, keep_original_order=True)
    outer, subgraphs = fx.Graph(), dict[str, Subgraph]()
    _, scope, *tensors = _inputs_of(split.graph)
    run = outer.placeholder("run")
    values: dict[Any, Any] = {scope: run} | {node: outer.node_copy(node) for node in tensors if node.users}
    for node in split.graph.nodes:
        if node.op == "call_module":
            inner: Any = split.get_submodule(node.target).graph
            given: Any = dict(zip(_inputs_of(inner), map(values.get, node.args), strict=True))
            is_part = int(node.target.rpartition("_")[2]) % 2 == 0
            values[node] = (
                _call_part(run, inner, given, block, subgraphs) if is_part else outer.graph_copy(inner, given)
            )
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "output":
            outer.output(fx.map_arg(node.args[0], values.__getitem__))
    _write_out(outer, lambda name: outer.call_function(ops.symbol, (run, name)), {})
    return save(outer), subgraphs, tuple(at for at, node in enumerate(tensors) if node.users)


def _assign_stages(graph: fx.Graph) -> dict[fx.Node, int]:
    """Give parts even numbers, and call-outs odd ones. A view is made again where it is read, so no part copies one."""
    stages, copies, stage = dict[fx.Node, int](), dict[tuple[fx.Node, int], fx.Node](), 0

    def local(node: fx.Node, own: int) -> fx.Node:
        if _is_free(node) and (node, own) not in copies:
            if node.target is ops.weight and own % 2:
                raise NotCovered(Code.HANDS_ON_WEIGHT())
            copies[node, own] = graph.node_copy(node, lambda source: local(source, own))
            stages[copies[node, own]] = own
        return copies.get((node, own), node)

    for node in [node for node in graph.nodes if node.op != "placeholder" and not _is_free(node)]:
        leaves_the_part = node.op == "output" or node.target in (ops.attention, ops.call_out, ops.segment_rows)
        step = 2 if node.target is ops.neighbourhood else leaves_the_part
        own = stages[node] = stages[node.args[0]] if node.target is operator.getitem else stage + step
        stage += 2 * step
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x, own=own: local(x, own))  # type: ignore[misc]
    graph.eliminate_dead_code()
    return stages


def _is_free(node: Any) -> bool:
    """Tell whether a node computes nothing."""
    target = node.args[0].target if node.target is operator.getitem else node.target
    return target in (ops.weight, ops.operand) or is_view(target)


def _call_part(
    run: fx.Node, inner: fx.Graph, given: dict[Any, Any], block: nn.Module, parts: dict[str, Subgraph]
) -> Any:
    """Add a part to `parts`, and its call to the outer graph. Returns its results, laid out as `inner` returns them."""
    outer, inputs = run.graph, [node for node in given if "shape" in node.meta]
    subgraph, lengths = _as_subgraph(inner, inputs, block)
    parts[name := f"part{len(parts) + 1}_{digest(subgraph)[:12]}"] = subgraph
    tensors = [given[node] for node in inputs]
    for length in lengths:
        tensors.append(outer.call_function(ops.size_input, (run, length)))
        tensors[-1].meta = {"dtype": ops.SIZE_INPUT, "shape": [length]}
    call, results = outer.call_function(ops.part, (run, name, tensors)), list[fx.Node]()

    def result(node: fx.Node) -> fx.Node:
        results.append(outer.call_function(operator.getitem, (call, len(results))))
        results[-1].meta = dict(node.meta)
        return results[-1]

    return fx.map_arg([*inner.nodes][-1].args[0], result)


def _as_subgraph(inner: fx.Graph, inputs: list[fx.Node], block: nn.Module) -> tuple[Subgraph, list[Any]]:
    """Return a part, and the sizes that it needs and no input has. Equal parts come out equal, and so share plans."""
    axes = [size for node in inputs for size in node.meta["shape"]]
    found = list(axes)
    for node in inner.nodes:
        fx.node.map_aggregate((node.args, node.kwargs, node.meta.get("shape", [])), found.append)
    symbols = {x.name: x for size in found if isinstance(size, sympy.Expr) for x in size.free_symbols}
    used = dict.fromkeys(
        name for size in found if isinstance(size, sympy.Expr) for name in symbols_in(from_sympy(size))
    )
    lengths = [symbols[name] for name in used if symbols[name] not in axes] or [1] * (not inputs)

    graph = fx.Graph()
    values: dict[Any, Any] = dict.fromkeys(_inputs_of(inner), graph.placeholder("block"))
    values |= {node: graph.node_copy(node) for node in inputs}
    for length in lengths:
        graph.placeholder("size").meta = {"dtype": ops.SIZE_INPUT, "shape": [length]}
    tensors, results = _inputs_of(graph)[1:], list[fx.Node]()
    fx.map_arg(graph.graph_copy(inner, values), results.append)  # type: ignore[arg-type]
    graph.output(results)

    def size_of(name: str) -> fx.Node:
        places = ((x, axis) for x in tensors for axis, size in enumerate(x.meta["shape"]) if size == symbols[name])
        return graph.call_function(torch.ops.aten.sym_size.int, next(places))

    _write_out(graph, size_of, {name: f"s{at}" for at, name in enumerate(used)})
    return Subgraph(save(graph), _weights_of(graph, block)), lengths


def _write_out(graph: fx.Graph, symbol: Callable[[str], fx.Node], names: dict[str, str]) -> None:
    """Turn the open sizes and devices among the arguments into nodes, and give each node its type as plain data."""
    made: dict[Any, fx.Node] = {}

    def call(function: Any, *operands: Any) -> fx.Node:
        if (function, operands) not in made:
            made[function, operands] = (
                symbol(*operands) if function is None else graph.call_function(function, operands)
            )
        return made[function, operands]

    def as_node(value: Any) -> Any:
        if isinstance(value, torch.device):
            return call(ops.device_of, _inputs_of(graph)[1])
        if not isinstance(value, sympy.Expr):
            return value
        expression: Expression = from_sympy(value)
        return evaluate(expression, {name: call(None, name) for name in symbols_in(expression)}, call)

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), as_node)
        if "shape" in node.meta:
            node.meta["type"] = (
                dtype_name(node.meta["dtype"]),
                [renamed(from_sympy(x), names) for x in node.meta["shape"]],
            )


def _weights_of(graph: fx.Graph, block: nn.Module) -> tuple[str, ...]:
    paths: Any = (node.args[1] for node in graph.nodes if node.target is ops.linear)
    of_products = (name for path in paths for name, _ in block.get_submodule(path).named_parameters(path))
    return tuple(sorted({*of_products, *(node.args[1] for node in graph.nodes if node.target is ops.weight)}))


def _inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]
