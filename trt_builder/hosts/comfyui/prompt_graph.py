"""Reading a prompt in ComfyUI's API format, which may hold anything until the host has validated it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

Prompt = dict[str, Any]
Link = tuple[str, int]
"""A node's id, and one of its outputs."""
ANY = {"*", "COMFY_MATCHTYPE_V3"}
STAGES = "MODEL", "VAE", "CLIP", "CLIP_VISION", "AUDIO_ENCODER", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL"
"""The types whose networks take a loader of their own."""
NETWORKS = *STAGES, "CONTROL_NET", "MODEL_PATCH"


class PromptGraph:
    def __init__(self, prompt: Prompt, classes: Mapping[str, Any]) -> None:
        self._prompt, self._classes = prompt, classes

    def outputs(self, name: str) -> list[str]:
        """Return a node's types. That of a choice among names is a list."""
        kinds = getattr(self._classes.get(class_of(self._prompt.get(name))), "RETURN_TYPES", ())
        return [str(kind) if isinstance(kind, str) else "COMBO" for kind in kinds]

    def links_into(self, name: str) -> Iterator[tuple[str, Link, str]]:
        """Yield each linked input with its type, which is the source's, or else the one that the input asks for."""
        node = self._prompt[name]
        for key, value in inputs_of(node).items() if class_of(node) in self._classes else ():
            if is_link(value) and 0 <= value[1] < len(kinds := self.outputs(value[0])):
                kind = kinds[value[1]]
                yield key, (value[0], value[1]), self._declared(node, key) if kind in ANY else kind

    def comes_from(self, link: Link, kind: str, sources: Collection[Link]) -> bool:
        seen, pending = {link}, [link] if sources else []
        for each in pending:
            earlier = {x for _, x, own in self.links_into(each[0]) if own == kind or own in ANY} - seen
            seen |= earlier
            pending += earlier
        return not seen.isdisjoint(sources)

    def needed_by(self, names: Iterable[str]) -> set[str]:
        """Return these nodes, and all from which their inputs come."""
        seen = set(pending := list(names))
        for name in pending:
            earlier = {x[0] for x in inputs_of(self._prompt.get(name)).values() if is_link(x)} - seen
            seen |= earlier
            pending += earlier
        return seen

    def _declared(self, node: Any, key: str) -> str:
        declared = self._classes[node["class_type"]].INPUT_TYPES()
        kind, *_ = (declared.get("required", {}) | declared.get("optional", {})).get(key, "*")
        return "*" if "," in str(kind) else str(kind)


def class_of(node: Any) -> str:
    return str(node.get("class_type")) if isinstance(node, dict) else ""


def inputs_of(node: Any) -> dict[str, Any]:
    return inputs if isinstance(node, dict) and isinstance(inputs := node.get("inputs"), dict) else {}


def is_link(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, int]
