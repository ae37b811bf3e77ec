"""Workflows beyond plain text-to-image, each in stock ComfyUI and on the engine."""

import functools
import statistics
from dataclasses import replace
from typing import Any

import torch

from ..core.errors import EngineError
from ..hosts.comfyui import features, running
from ..hosts.comfyui.checkpoints import seeded_vae
from ..hosts.comfyui.obstacles import KEY
from ..weights.seeded import seeded_tensor
from .compare import in_turns, what_ran
from .meters import measuring, say
from .options import OURS, STOCK
from .workload import Result, Workload

_PATCHES = {
    "free_u": features.with_free_u,
    "cross_attention_patch": features.with_cross_attention_patch,
    "cross_attention_replaced": features.with_cross_attention_replaced,
}
_CHANGES_OF_WEIGHTS = 3
_MORE_ROUNDS = 7


def workflows(work: Workload, stock: Any, ours: Any, engine: str) -> Result:
    say("preparing the workflows")
    loras, source = features.two_loras(stock), work.load()
    controlled = work.with_prompts(features.with_controlnet(work.prompts, work.config, work.device))
    vae = seeded_vae()
    fast_vae, latent = work.accelerate_vae(vae), seeded_tensor(work.latent_shape, torch.float32, torch.device("cpu"))
    fast_vae.decode(latent)
    for decoder in running.store().engines():
        if not running.is_for_a_unet(decoder):
            work.tune(decoder.name)
    with measuring("the workflows"):
        with_loras = loras(work.accelerate(source, engine), 1.0)
        rows = {"two_loras": _pair(work, loras(stock, 1.0), with_loras) | _against_plain(work, with_loras, ours)}
        rows["two_loras"] |= _change_of_weights(work, source, loras, engine)
        rows["controlnet"] = _pair(controlled, stock, ours)
        rows |= {name: _pair(work, patch(stock), patch(ours)) for name, patch in _PATCHES.items()}
        ways = in_turns(work, {STOCK: lambda steps: vae.decode(latent), OURS: lambda steps: fast_vae.decode(latent)})
        if (report := fast_vae.trt_builder_halves["decoder"].accelerator.report).pytorch or not report.engines:
            raise EngineError(f"The engine did not decode. {report}")
        rows["vae_decode"] = _with_speedup(ways)
    return rows


def _pair(work: Workload, stock: Any, ours: Any) -> Result:
    models = {STOCK: stock, OURS: ours}
    ways = in_turns(work, {way: functools.partial(work.sample, model) for way, model in models.items()})
    ways[OURS] |= what_ran(ours)
    return _with_speedup(ways)


def _against_plain(work: Workload, with_loras: Any, plain: Any) -> Result:
    """A difference of a percent shows only in many more rounds."""
    longer = work.with_options(replace(work.options, rounds=_MORE_ROUNDS * work.options.rounds))
    models = {"plain": plain, OURS: with_loras}
    ways = in_turns(longer, {way: functools.partial(work.sample, model) for way, model in models.items()})
    return {"plain": ways["plain"], "time_over_plain": round(ways[OURS]["image_ms"] / ways["plain"]["image_ms"], 3)}


def _with_speedup(ways: dict[str, Result]) -> Result:
    return ways | {"speedup_vs_stock": round(ways[STOCK]["image_ms"] / ways[OURS]["image_ms"], 3)}


def _change_of_weights(work: Workload, source: Any, loras: Any, engine: str) -> Result:
    """Our own seconds: all but ComfyUI's patching, up to the end of the first network call."""
    after: list[float] = []
    before: list[float] = []
    fast = work.accelerate(source, engine)
    work.sample(fast, 2)
    for change in range(_CHANGES_OF_WEIGHTS):
        after.append(_first_call_ms(work, loras(fast, 0.5 + 0.1 * change)))
    for change in range(_CHANGES_OF_WEIGHTS):
        patched = loras(source, 0.2 + 0.1 * change)
        leaving_ms = work.timed(functools.partial(fast.get_attachment(KEY).release, plans_too=False))[0]
        loader_ms, newer = work.timed(functools.partial(work.accelerate, patched, engine))
        before.append(leaving_ms + loader_ms + _first_call_ms(work, newer))
        fast = newer
    return {
        "change_after_loader_s": round(statistics.median(after) / 1000, 3),
        "change_before_loader_s": round(statistics.median(before) / 1000, 3),
    }


def _first_call_ms(work: Workload, model: Any) -> float:
    """What it takes longer than that of the next image."""
    with work.first_call(model) as calls:
        work.sample(model, 2)
    with work.first_call(model) as later:
        work.sample(model, 2)
    return calls[0][1] - later[0][1]
