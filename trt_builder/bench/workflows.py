"""Workflows beyond plain text-to-image, each in stock ComfyUI and on the engine."""

import statistics
from collections.abc import Callable
from typing import Any

from .compare import card_times, time_models
from .fixtures import comfyui_workflows
from .meters import measuring, say
from .options import COMPILE_GRAPH, EAGER_GRAPH, OURS, OURS_TORCH, STOCK
from .pixels import Decoders
from .workload import Result, Workload

_PATCHES = {
    "free_u": comfyui_workflows.with_free_u,
    "cross_attention_patch": comfyui_workflows.with_cross_attention_patch,
    "cross_attention_replaced": comfyui_workflows.with_cross_attention_replaced,
}
_ATTENTIONS = {
    "int8_attention": comfyui_workflows.with_int8_attention,
    "sparse_attention": comfyui_workflows.with_sparse_attention,
}
_CHANGES_OF_WEIGHTS = 3


def workflows(work: Workload, models: dict[str, Any]) -> Result:
    say("preparing the workflows")
    engines, stock = work.engines(), models[STOCK]
    both = {way: model for way, model in models.items() if way in (STOCK, OURS, OURS_TORCH)}
    if not work.is_unet:
        with measuring("the workflows"):
            rows = _with_an_attention_node(work, both)
            if sparse := _with_node(both, "sparse_attention"):
                rows["sparse_attention"] = _row(work, sparse)
            return rows
    ours, loras = {way: model for way, model in both.items() if way != STOCK}, comfyui_workflows.two_loras(stock)
    controlled = work.with_prompts(comfyui_workflows.with_controlnet(work.prompts, work.config, work.device))
    decoders = Decoders(work, work.video_or_image(stock, 2))

    def changed(change: Callable[[Any], Any], some: dict[str, Any]) -> dict[str, Any]:
        return {way: change(model) for way, model in some.items()}

    with measuring("the workflows"):
        pair = {STOCK: stock, OURS: models[OURS]}
        rows = {"controlnet": _row(controlled, pair)}
        rows |= {name: _row(work, changed(patch, pair)) for name, patch in _PATCHES.items()}
        graph = models.get(COMPILE_GRAPH, models[EAGER_GRAPH])
        rows["easy_cache"] = _beside_plain(work, both | {"graph": graph}, comfyui_workflows.with_easy_cache)
        rows |= _with_an_attention_node(work, both)
        source = work.load()
        with_loras = {STOCK: loras(stock, 1.0), OURS: loras(work.accelerate(source, engines[OURS]), 1.0)}
        rows["two_loras"] = row = _row(work, with_loras | {"plain": models[OURS]})
        row["time_over_plain"] = round(row[OURS]["image_ms"] / row["plain"]["image_ms"], 3)
        del with_loras
        for way in reversed(ours):
            row |= (changes := _change_of_weights(work, source, loras, engines[way]))
            row[way] = row.get(way, {}) | changes
        rows["vae_decode"] = _with_speedup(decoders.in_turns())
    return rows


def _with_an_attention_node(work: Workload, models: dict[str, Any]) -> Result:
    if not _with_node(models, "int8_attention"):
        return {}
    return {"int8_attention": _beside_plain(work, models, comfyui_workflows.with_int8_attention)}


def _with_node(models: dict[str, Any], row: str) -> dict[str, Any]:
    """Return the models behind an attention node, or none if this host or card cannot run that."""
    changed = {way: _ATTENTIONS[row](model) for way, model in models.items()}
    return changed if all(changed.values()) else {}


def add_card_times(work: Workload, models: dict[str, Any], rows: Result) -> None:
    """Add the card's own time to the rows of the attention nodes."""
    for name in (name for name in _ATTENTIONS if name in rows):
        say(f"with {name}")
        for way, times in card_times(work, _with_node({way: models[way] for way in (STOCK, OURS)}, name)).items():
            rows[name][way] |= times


def _row(work: Workload, models: dict[str, Any]) -> Result:
    return _with_speedup(time_models(work, models))


def _beside_plain(work: Workload, models: dict[str, Any], change: Callable[[Any], Any]) -> Result:
    """Time each way with a node and without it. What the node adds to a bare graph is its own cost."""
    plain = {f"{way}_plain": model for way, model in models.items() if way != STOCK}
    row = _row(work, {way: change(model) for way, model in models.items()} | plain)
    own_ms = max(0, row["graph"]["image_ms"] - row["graph_plain"]["image_ms"]) if "graph" in row else 0
    for way in (way for way in models if way.startswith(OURS)):
        row[way]["time_over_plain"] = round((row[way]["image_ms"] - own_ms) / row[f"{way}_plain"]["image_ms"], 3)
    return row | {"own_cost_ms": round(own_ms, 1)}


def _with_speedup(ways: dict[str, Result]) -> Result:
    return ways | {"speedup_vs_stock": round(ways[STOCK]["image_ms"] / ways[OURS]["image_ms"], 3)}


def _change_of_weights(work: Workload, source: Any, loras: Any, engine: str) -> Result:
    """Return our own seconds after a change of LoRAs: all but ComfyUI's patching, up to the first call's end."""
    cached = [work.accelerate(source, engine)]
    work.sample(cached[0], 2)
    after = [_first_call_ms(work, loras(cached[0], 0.5 + 0.1 * change)) for change in range(_CHANGES_OF_WEIGHTS)]
    before = []
    for change in range(_CHANGES_OF_WEIGHTS):
        patched, leaving_ms = loras(source, 0.2 + 0.1 * change), work.timed(cached.clear)[0]
        loader_ms = work.timed(lambda: cached.append(work.accelerate(patched, engine)))[0]  # noqa: B023
        before.append(leaving_ms + loader_ms + _first_call_ms(work, cached[0]))
    return {
        "change_after_loader_s": round(statistics.median(after) / 1000, 3),
        "change_before_loader_s": round(statistics.median(before) / 1000, 3),
    }


def _first_call_ms(work: Workload, model: Any) -> float:
    """Return how much longer an image's first call takes than the next image's."""
    with work.first_call(model, merged=True) as calls:
        work.sample(model, 2)
    with work.first_call(model) as later:
        work.sample(model, 2)
    return calls[0][1] - later[0][1]
