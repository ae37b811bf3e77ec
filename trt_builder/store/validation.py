"""Checking, as plain data, that a manifest's graphs are whole, and name nothing outside the vocabulary."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ..core.open_sizes import evaluate
from ..core.reasons import Reason
from . import vocabulary

if TYPE_CHECKING:
    from .manifest import Manifest, Trace

_SIZE_LISTS = "sizes", "guards", "assumptions", "limits"
_NAMED: dict[str, Callable[[str], bool]] = {
    "named tuple": vocabulary.is_class,
    "object": vocabulary.is_class,
    "closure": vocabulary.is_closure,
    "enum": vocabulary.is_class,
    "function": vocabulary.is_function,
    "member": vocabulary.is_path,
    "dtype": vocabulary.is_constant,
}
_CONSTANTS = "size", "again", "opaque", "bool", "int", "float", "str", "none", "member", "dtype", "function", "enum"


def require_sound(manifest: "Manifest") -> None:
    """Check a manifest. Raises ValueError, or whatever error of lookup or type its data leads to."""
    require_plain(manifest.spec.architecture.config)
    require_plain(json.loads(manifest.spec.call.extras or "{}"))
    for entry in manifest.spec.architecture.config.get("structure", ()):
        _layer(entry["layers"])
    for trace in manifest.traces:
        _trace(trace)


def require_plain(config: Any) -> None:
    """Check that a network's configuration names no code."""
    if isinstance(config, dict):
        _require(vocabulary.is_configured_layer(config["target"]) if "target" in config else True, config.get("target"))
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        require_plain(item)


def _layer(tree: dict[str, Any]) -> None:
    _require(tree["class"].startswith(":") or vocabulary.is_layer_class(tree["class"]), tree["class"])
    for signature, _ in tree["settings"].values():
        _signature(signature)
    for _, inner in tree["layers"]:
        if inner is not None:
            _layer(inner)


def _trace(trace: "Trace") -> None:
    example = trace.example
    _require(all(len(pair) == 2 for pair in example.settings), "a setting without a value")
    for path in (*example.layers, *(key for key, _ in example.settings if "." in key), trace.block):
        _require(vocabulary.is_path(path.rpartition(".")[0]), path)
    for target in (*example.patches, *(result.target for result in example.results)):
        _require(vocabulary.is_target(target), target)
    for result in example.results:
        _signature(json.loads(result.signature))
    if trace.block:
        _signature(arguments := json.loads(example.arguments))
    if trace.graph:
        _names(graph := json.loads(trace.graph))
    if trace.is_readable:
        _require(bool(trace.graph) != bool(str(Reason.load(trace.reason) or "")), "a trace with a graph and a reason")
    if trace.is_readable and trace.graph:
        _block(graph, _tensors_in(arguments))


def _names(data: Any) -> None:
    """Check each target and class that a graph names, whichever release's form it has."""
    match data:
        case {"target": target}:
            _require(vocabulary.is_target(target), target)
        case [str(tag), str(name), *_] if tag in _NAMED:
            _require(_NAMED[tag](name), name)
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        _names(item)


def _block(graph: dict[str, Any], tensors: int) -> None:
    sizes, nodes = graph["sizes"], graph["nodes"]
    _sizes([*(size for key in _SIZE_LISTS for size in sizes[key]), *graph["numbers"]], sizes["example"])
    _sizes((size for *_, kind in nodes if kind for size in kind[1]), sizes["example"])
    parts = {name: _graph(part["nodes"]) for name, part in graph["subgraphs"].items()}
    inputs, outputs = _graph(nodes)
    for call in graph["calls"]:
        _require(vocabulary.is_path(call.get("preferred", "")), call.get("preferred"))
        _require(call.get("cause") is None or bool(str(Reason.load(call["cause"]))), "a call-out with an empty cause")
        _signature(call["arguments"])
        _signature(call["result"])
    for target, args, _, _ in (node for node in nodes if node[0] in ("part", "attention", "call_out")):
        taken = parts[args[1]][0] if target == "part" else _tensors_in(graph["calls"][args[1]]["arguments"])
        _require(taken == len(args[2]), "a step that is given other tensors than it takes")
    _signature(graph["result"])
    _require(_tensors_in(graph["result"]) == len(graph["results"]), "other results than it returns")
    _require({*graph["results"], *(at for _, at in graph["written"])} <= set(range(outputs)), "a lost result")
    given = {*graph["inputs"], *(at for at, _ in graph["written"]), *(at for _, at in graph["returned"])}
    _require(given <= set(range(tensors)) and len(graph["inputs"]) == inputs, "an input that it is not given")


def _graph(nodes: list[Any]) -> tuple[int, int]:
    """Return the numbers of its tensor inputs and of its outputs. FX makes Python source of what is checked here."""
    for place, (target, args, kwargs, kind) in enumerate(nodes):
        _require(target in ("input", "output") or vocabulary.is_operator(target), target)
        _require(all(map(str.isidentifier, kwargs)), kwargs)
        _require(kind is None or vocabulary.is_constant(kind[0]), kind)
        _argument([args, list(kwargs.values())], place)
    _require(nodes[0][0] == "input" and nodes[-1][0] == "output", "a graph without an input or an output")
    return sum(node[0] == "input" for node in nodes) - 1, len(nodes[-1][1][0])


def _argument(argument: Any, place: int) -> None:
    match argument:
        case list():
            for each in argument:
                _argument(each, place)
        case {"value": earlier}:
            _require(earlier in range(place), "a value that no operator gives")
        case {"torch": name}:
            _require(vocabulary.is_constant(name), name)
        case _:
            _require(isinstance(argument, int | float | str | None), argument)


def _signature(node: Any) -> None:
    tag, *content = node
    if tag in _NAMED:
        _require(_NAMED[tag](content[0]), content[0])
    match tag:
        case "tensor":
            _require(type(content[0]) is int and vocabulary.is_constant(content[1]), content)
        case "list" | "tuple" | "complex" | "named tuple" | "closure":
            for item in content[tag in _NAMED :]:
                _signature(item)
        case "dict" | "options" | "object":
            for _, item in content[-1]:
                _signature(item)
        case _:
            _require(tag in _CONSTANTS, tag)


def _tensors_in(node: Any) -> int:
    if node[:1] == ["tensor"] and len(node) == 3:
        return 1
    return sum(_tensors_in(item) for item in node if isinstance(item, list))


def _sizes(sizes: Iterable[Any], symbols: dict[str, int]) -> None:
    for size in sizes:
        _require(isinstance(evaluate(size, symbols), int | float), "a size that is no number")


def _require(condition: bool, named: Any) -> None:
    if not condition:
        raise ValueError(f"it has {named!s:.80}, which no engine may have")
