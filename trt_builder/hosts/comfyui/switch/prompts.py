"""Putting loaders into a prompt in ComfyUI's API format, and taking them out again."""

from collections.abc import Collection, Mapping
from typing import Any

from ..prompt_graph import ANY, STAGES, Link, Prompt, PromptGraph, class_of, inputs_of, is_link

INSERTED = {kind: f"TRTBuilderSwitched_{kind}" for kind in STAGES}
"""The node that the switch puts on a link, by the link's type."""
SOURCE = "source"
_RESULTS = {"LATENT", "IMAGE", "AUDIO", "VIDEO", "GUIDER"}
_NEED_NO_ENGINE = {"SIGMAS", "STRING", "INT", "FLOAT", "BOOLEAN", "LORA_MODEL", "LOSS_MAP"}
"""What schedulers give, nodes that describe a model, and training."""


def with_loaders(prompt: Prompt, classes: Mapping[str, Any], left_out: Collection[Link] = ()) -> Prompt:
    """Return a prompt with a loader before each node that runs a network, unless that comes from `left_out`.

    Whatever is wrong with the prompt stays as it is, for the host to name.
    """
    graph, result = PromptGraph(prompt, classes), dict(prompt)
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
    ours = (name for name, node in prompt.items() if class_of(node) in INSERTED.values())
    if not (sources := {name: inputs_of(prompt[name]).get(SOURCE) for name in ours}):
        return prompt
    result = {name: node for name, node in prompt.items() if name not in sources}
    for name, node in list(result.items()):
        if links := {key: sources[x[0]] for key, x in inputs_of(node).items() if is_link(x) and x[0] in sources}:
            result[name] = node | {"inputs": node["inputs"] | links}
    return result


def _runs(kind: str, outputs: set[str]) -> bool:
    """Tell whether a node with these outputs may run what it is given, as against patching it or handing it on."""
    return bool(outputs & _RESULTS or (outputs - _NEED_NO_ENGINE and outputs.isdisjoint({kind, *ANY})))
