"""A traced block as text, printed by FX."""

import re

import torch
from torch.fx.passes.shape_prop import TensorMetadata

from ..core.open_sizes import as_text
from .block import BlockGraph
from .serialization import Nodes, load

_FREED = re.compile(r";  [\w =]+ = None$", re.MULTILINE)


def readable(graph: BlockGraph) -> str:
    """Return the outer graph with its guards and call-outs, and then each part."""
    sizes = graph.sizes
    lines = ["# Example: " + ", ".join(f"{name} = {value}" for name, value in sizes.example.items())]
    lines += [f"# Guard: {as_text(guard)}" for guard in sizes.guards]
    for index, call in enumerate(graph.calls):
        remark = f", {call.heads} heads" if call.heads else f": {call.reason}" if call.reason else ""
        lines.append(f"# Call {index}: {call.target}{remark}")
    lines.append(_source(graph.nodes, "run", "block"))
    return "\n".join([*lines, *(_source(x.nodes, "block", name) for name, x in graph.subgraphs.items())])


def _source(nodes: Nodes, scope: str, name: str) -> str:
    graph = load(nodes, scope).graph
    for node in (node for node in graph.nodes if node.meta["type"]):
        dtype, shape = getattr(torch, node.meta["type"][0]), tuple(map(as_text, node.meta["type"][1]))
        node.meta["tensor_meta"] = TensorMetadata(shape, dtype, False, (), None, False, {})  # type: ignore[arg-type]
    source = graph.python_code("self", verbose=True).src
    lines = _FREED.sub("", source[source.index("def forward") :]).replace("forward(self, ", f"{name}(", 1).splitlines()
    code = (line for line in lines if line.strip() and not line.strip().startswith("#"))
    return "\n".join(code).replace("torch.ops.", "").replace("trt_builder_", "trt_builder.") + "\n"
