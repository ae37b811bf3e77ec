"""Checking, as plain data, that a manifest's programs can run and name nothing outside the vocabulary."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ..core.open_sizes import evaluate
from . import vocabulary

if TYPE_CHECKING:
    from .manifest import Manifest, Trace

_SIZE_LISTS = "sizes", "guards", "assumptions", "limits", "numbers"
_NAMED: dict[str, Callable[[str], bool]] = {
    "named tuple": vocabulary.is_class,
    "object": vocabulary.is_class,
    "closure": vocabulary.is_closure,
    "member": vocabulary.is_path,
    "dtype": vocabulary.is_constant,
}
_CONSTANTS = "size", "again", "opaque", "bool", "int", "float", "str", "none", "member", "dtype"


def require_sound(manifest: "Manifest") -> None:
    """Raises ValueError, or whatever error of lookup or type the data leads to."""
    require_plain(manifest.spec.architecture.config)
    require_plain(json.loads(manifest.spec.call.extras or "{}"))
    for trace in manifest.traces:
        _trace(trace)
    for choice in manifest.choices:
        if manifest.traces and choice.part != "attention":
            _part(choice.part)


def require_plain(config: Any) -> None:
    """Check that a network's configuration names no code."""
    if isinstance(config, dict):
        _require(vocabulary.is_configured_layer(config["target"]) if "target" in config else True, config.get("target"))
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        require_plain(item)


def _trace(trace: "Trace") -> None:
    example = trace.example
    _require(all(len(pair) == 2 for pair in example.settings), "a setting without a value")
    for path in (*example.layers, *(key for key, _ in example.settings if "." in key), trace.block):
        _require(vocabulary.is_path(path.rpartition(".")[0]), path)
    for result in example.results:
        _require(vocabulary.is_target(result.target), result.target)
        _signature(json.loads(result.signature))
    if trace.block:
        _signature(arguments := json.loads(example.arguments))
    if trace.program:
        _program(json.loads(trace.program), _tensors_in(arguments))


def _program(program: dict[str, Any], inputs: int) -> None:
    symbols, known = program["example"], set(range(inputs))
    _sizes((size for key in _SIZE_LISTS for size in program[key]), symbols)
    _require(bool(program["steps"]), "a program without steps")
    for step in program["steps"]:
        _require(known.issuperset(step["inputs"]), "a value that no step gives")
        _sizes([*step["size_inputs"], *(size for shape in step["shapes"] for size in shape)], symbols)
        if step["part"]:
            counts = len(step["inputs"]) + len(step["size_inputs"]), len(step["outputs"])
            _require(_part(step["part"]) == counts, "a part with other inputs or results than its step")
        elif call := step["call"]:
            _require(vocabulary.is_target(call["target"]), call["target"])
            _require(vocabulary.is_path(call.get("preferred", "")), call.get("preferred"))
            _sizes(call["numbers"], symbols)
            for key, values in (("arguments", "inputs"), ("result", "outputs")):
                _signature(call[key])
                _require(_tensors_in(call[key]) == len(step[values]), "a call-out with other tensors than its step")
        else:
            _node(step["view"], set(step["inputs"]))
        known.update(step["outputs"])
    _signature(program["result"])
    _require(_tensors_in(program["result"]) == len(program["results"]), "other results than it returns")
    _require(known.issuperset([*program["results"], *(value for _, value in program["written"])]), "a lost result")
    given = [*(at for at, _ in program["written"]), *(at for _, at in program["returned"])]
    _require(set(given) <= set(range(inputs)), "an input that it is not given")


def _part(name: str) -> tuple[int, int]:
    """Return the numbers of its inputs and of its results."""
    inputs, _, nodes, results = json.loads(name.partition(" ")[2])
    known = set(range(len(inputs)))
    for _, dtype in inputs:
        _require(vocabulary.is_constant(dtype), dtype)
    for node in nodes:
        _node(node, known)
    _require(known.issuperset(results), "a lost result")
    return len(inputs), len(results)


def _node(node: Any, known: set[int]) -> None:
    operator, args, kwargs, results = node
    _require(operator == "linear" or vocabulary.is_operator(operator), operator)
    _argument([args, list(kwargs.values())], known)
    known.update(results)


def _argument(argument: Any, known: set[int]) -> None:
    match argument:
        case list():
            for each in argument:
                _argument(each, known)
        case {"value": number}:
            _require(number in known, "a value that no operator gives")
        case {"torch": name}:
            _require(vocabulary.is_constant(name), name)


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
