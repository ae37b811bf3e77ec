"""Putting loaders into a prompt in ComfyUI's API format, and taking them out again."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

Prompt = dict[str, Any]
Link = tuple[str, int]
"""A node's id, and one of its outputs."""

INSERTED = {"MODEL": "TRTBuilderSwitchedModel", "VAE": "TRTBuilderSwitchedVAE"}
"""The node that the switch puts on a link, by the link's type."""
SOURCE = "source"
_ANY = {"*", "COMFY_MATCHTYPE_V3"}
_RESULTS = {"LATENT", "IMAGE", "AUDIO", "VIDEO", "GUIDER"}
_NEED_NO_ENGINE = {"SIGMAS", "STRING", "INT", "FLOAT", "BOOLEAN", "LORA_MODEL", "LOSS_MAP"}
"""What schedulers give, nodes that describe a model, and training."""


def with_loaders(prompt: Prompt, classes: Mapping[str, Any], left_out: Collection[Link] = ()) -> Prompt:
    """Return a prompt with a loader before each node that runs a model or a VAE, unless that comes from `left_out`.

    Whatever is wrong with the prompt stays as it is, for the host to name.
    """
    graph, result = _Graph(prompt, classes), dict(prompt)
    for name, node in prompt.items():
        for key, link, kind in graph.links_into(name):
            if (
                kind in INSERTED
                and _runs(kind, set(graph.outputs(name)))
                and not graph.comes_from(link, kind, left_out)
            ):
                # One for all that share a source. A colon would stand for a subgraph.
                loader = f"trt_builder {kind} {link[0].replace(':', ' in ')} {link[1]}"
                result[loader] = {"class_type": INSERTED[kind], "inputs": {SOURCE: list(link)}}
                result[name] = node | {"inputs": result[name]["inputs"] | {key: [loader, 0]}}
    return result


def without_loaders(prompt: Prompt) -> Prompt:
    """Undo `with_loaders`. A prompt that has none of them is returned itself."""
    ours = (name for name, node in prompt.items() if _class_of(node) in INSERTED.values())
    if not (sources := {name: _inputs_of(prompt[name]).get(SOURCE) for name in ours}):
        return prompt
    result = {name: node for name, node in prompt.items() if name not in sources}
    for name, node in list(result.items()):
        if links := {key: sources[x[0]] for key, x in _inputs_of(node).items() if _is_link(x) and x[0] in sources}:
            result[name] = node | {"inputs": node["inputs"] | links}
    return result


class _Graph:
    def __init__(self, prompt: Prompt, classes: Mapping[str, Any]) -> None:
        self._prompt, self._classes = prompt, classes

    def outputs(self, name: str) -> list[str]:
        """Return a node's types. That of a choice among names is a list."""
        kinds = getattr(self._classes.get(_class_of(self._prompt.get(name))), "RETURN_TYPES", ())
        return [str(kind) if isinstance(kind, str) else "COMBO" for kind in kinds]

    def links_into(self, name: str) -> Iterator[tuple[str, Link, str]]:
        """Yield each linked input with its type, which is the source's, or else the one that the input asks for."""
        node = self._prompt[name]
        for key, value in _inputs_of(node).items() if _class_of(node) in self._classes else ():
            if _is_link(value) and 0 <= value[1] < len(kinds := self.outputs(value[0])):
                kind = kinds[value[1]]
                yield key, (value[0], value[1]), self._declared(node, key) if kind in _ANY else kind

    def comes_from(self, link: Link, kind: str, sources: Collection[Link]) -> bool:
        seen, pending = {link}, [link] if sources else []
        for each in pending:
            earlier = {x for _, x, own in self.links_into(each[0]) if own == kind or own in _ANY} - seen
            seen |= earlier
            pending += earlier
        return not seen.isdisjoint(sources)

    def _declared(self, node: Any, key: str) -> str:
        declared = self._classes[node["class_type"]].INPUT_TYPES()
        kind, *_ = (declared.get("required", {}) | declared.get("optional", {})).get(key, "*")
        return str(kind)


def _runs(kind: str, outputs: set[str]) -> bool:
    """Tell whether a node with these outputs may run what it is given, as against patching it or handing it on."""
    return bool(outputs & _RESULTS or (outputs - _NEED_NO_ENGINE and outputs.isdisjoint({kind, *_ANY})))


def _class_of(node: Any) -> str:
    return str(node.get("class_type")) if isinstance(node, dict) else ""


def _inputs_of(node: Any) -> dict[str, Any]:
    return inputs if isinstance(node, dict) and isinstance(inputs := node.get("inputs"), dict) else {}


def _is_link(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, int]
