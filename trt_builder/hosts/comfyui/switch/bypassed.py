"""Finding what bypassed loaders are given. A prompt has no trace of them, so this reads the workflow beside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..prompt_graph import Link

_LOADERS = "TensorRTUNetLoader", "TensorRTVAELoader", "TensorRTLoader"
_BYPASS, _INPUTS, _OUTPUTS = 4, "-10", "-20"
_OF_A_LINK = "id", "origin_id", "origin_slot", "target_id", "target_slot", "type"


def sources_of_bypassed_loaders(workflow: dict[str, Any]) -> set[Link]:
    """Return those outputs, by the ids that their nodes have in the prompt."""
    subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", ())}
    return set(filter(None, _Scope(workflow, subgraphs).sources()))


@dataclass
class _Scope:
    """The workflow itself, or one use of a subgraph."""

    graph: dict[str, Any]
    subgraphs: dict[str, Any]
    prefix: str = ""
    outer: tuple["_Scope", Any] | None = None
    """Where it is used, and by which node."""

    def __post_init__(self) -> None:
        links = (x if isinstance(x, dict) else dict(zip(_OF_A_LINK, x, strict=False)) for x in self.graph["links"])
        self._links = {link["id"]: link for link in links}
        self._nodes = {str(node["id"]): node for node in self.graph["nodes"]}

    def sources(self) -> Iterator[Link | None]:
        for node in self._nodes.values():
            if node["type"] in _LOADERS and node.get("mode") == _BYPASS:
                yield self._through(node, node["outputs"][0]["type"])
            elif node["type"] in self.subgraphs and not node.get("mode"):
                yield from self._inside(node).sources()

    def _inside(self, node: Any) -> "_Scope":
        return _Scope(self.subgraphs[node["type"]], self.subgraphs, f"{self.prefix}{node['id']}:", (self, node))

    def _through(self, node: Any, kind: str) -> Link | None:
        """Return the source of what a node hands on untouched."""
        inputs = (x for x in node.get("inputs", ()) if "*" in (kind, x["type"]) or kind in x["type"].split(","))
        return self._source(next((x.get("link") for x in inputs), None), kind)

    def _source(self, link_id: Any, kind: str) -> Link | None:
        if (link := self._links.get(link_id)) is None:
            return None
        origin, slot = str(link["origin_id"]), link["origin_slot"]
        if origin == _INPUTS and self.outer:
            (scope, user), name = self.outer, self.graph["inputs"][slot]["name"]
            return scope._source(next((x.get("link") for x in user["inputs"] if x["name"] == name), None), kind)
        node = self._nodes[origin]
        if node.get("mode") == _BYPASS or node["type"] == "Reroute":
            return self._through(node, link.get("type", kind) if kind == "*" else kind)
        if node["type"] not in self.subgraphs:
            return self.prefix + origin, slot
        inner = self._inside(node)
        leaving = (
            x["id"] for x in inner._links.values() if (str(x["target_id"]), x["target_slot"]) == (_OUTPUTS, slot)
        )
        return inner._source(next(leaving, None), kind)
