"""From a new prompt to pixels, with the loaders that the switch puts in."""

import functools
import statistics
from typing import Any, NamedTuple

from torch import Tensor

from ..cuda.graphs import give_back_memory
from ..hosts.comfyui import running
from ..hosts.comfyui.adapters.obstacles import KEY
from ..hosts.comfyui.private_api import release
from ..models.accuracy import relative_error
from ..service.jobs import JOBS
from .faults import require_every_tactic
from .fixtures.comfyui_stages import STAGES, cut_to
from .fixtures.comfyui_vaes import seeded_vae
from .meters import card_time, measuring, peak_of, say, vram_in_use
from .options import OURS, STOCK
from .stages import accelerator_of, as_a_node, loaded, see_the_trial_through, settle, switched
from .transformers import REQUESTS
from .workload import Result, Workload

_MORE_TOKENS = 33
"""Z-Image pads its prompts to multiples of 32 tokens."""
_STAGES = "encoding", "sampling", "decoding"


class Networks(NamedTuple):
    clip: Any
    model: Any
    vae: Any


def run(work: Workload) -> Result:
    """Both ways have the same networks, so each makes its images in a row: a change of way costs a load."""
    stock, options = _networks(work), work.options
    ours = Networks(*(switched(each, options) for each in stock))
    latent = work.video_or_image(stock.model, 2)
    encode, decode = functools.partial(_encode, work, ours.clip, 0), functools.partial(_decode, ours.vae, latent)
    stages = encode, functools.partial(work.sample_anyhow, ours.model, 2), decode
    settle(lambda: [stage() for stage in stages], options)
    require_every_tactic()
    with measuring("the whole wait"):
        accelerators = (
            accelerator_of(ours.clip, "encode"),
            ours.model.get_attachment(KEY),
            accelerator_of(ours.vae, "decode"),
        )
        for stage, accelerator in zip(stages, accelerators, strict=True):
            see_the_trial_through(stage, accelerator)
        for at in range(options.rounds):  # Else the first way would wait for cuDNN to compile what both use.
            work.with_prompts(work.seeded_prompts(_more_tokens(work, at))).sample_anyhow(stock.model, 1)
        row, pixels = _in_a_row(work, ours)
        reports = {stage: str(each.report) for stage, each in zip(_STAGES, accelerators, strict=True)}
        stocks, expected = _in_a_row(work, stock)
        rows = {STOCK: stocks | {"latent_error": 0.0}, OURS: row | {"latent_error": relative_error(pixels, expected)}}
        say(f"{rows}. {reports}")
        if work.device.type == "cuda":
            give_back_memory(work.device)
            weights = vram_in_use(work.device)
            rows[STOCK] |= _on_the_card(work, stock, weights)
            _image(work, ours, 0, 2)
            rows[OURS] |= _on_the_card(work, ours, weights)
    JOBS.cancel_all(running.store())
    speedup = round(rows[STOCK]["image_ms"] / rows[OURS]["image_ms"], 3)
    return {"whole_wait": {"ways": rows, "speedup_vs_stock": speedup, "reports": reports}, "comfyui": release()}


def _networks(work: Workload) -> Networks:
    say("writing the files, with seeded weights")
    work.write()
    options, folder, encoder = work.options, work.checkpoint.parent, str(REQUESTS[work.options.arch].encoder)
    clip = loaded(cut_to(encoder, options.blocks), folder / "encoder.safetensors", options.file)
    file = folder / "vae.safetensors"
    vae = loaded(STAGES[work.vae], file, None) if work.vae in STAGES else seeded_vae(work.vae, file)
    give_back_memory(work.device)
    return Networks(clip, work.load(), vae)


def _more_tokens(work: Workload, at: int) -> int:
    """Return the further tokens of a round's prompt, which has a new length unless the model pads it."""
    return (at + 1) * _MORE_TOKENS * (not REQUESTS[work.options.arch].pads_prompts)


def _in_a_row(work: Workload, networks: Networks) -> tuple[Result, Tensor]:
    """Return a row, and the last pixels."""
    _image(work, networks, 0, 2)
    times = []
    for at in range(work.options.rounds):
        stages, pixels = _image(work, networks, _more_tokens(work, at))
        times.append(stages)
    totals = list(map(sum, times))
    row = {"image_ms": statistics.median(totals), "min_ms": min(totals), "max_ms": max(totals)}
    row |= {f"{stage}_ms": statistics.median(x) for stage, x in zip(_STAGES, zip(*times, strict=True), strict=True)}
    return {name: round(ms, 1) for name, ms in row.items()}, pixels


def _on_the_card(work: Workload, networks: Networks, weights: int) -> Result:
    with peak_of(lambda: vram_in_use(work.device), 0.002) as peak:
        times = card_time(lambda: _image(work, networks, _more_tokens(work, work.options.rounds)))
    return times | {"peak_vram_gib": peak.gib_above(weights)}


def _image(
    work: Workload, networks: Networks, more_tokens: int, steps: int | None = None
) -> tuple[tuple[float, ...], Tensor]:
    """Return each stage's milliseconds, and the pixels."""
    prompted = work.with_prompts(work.seeded_prompts(more_tokens))
    encoding_ms, _ = work.timed(lambda: _encode(work, networks.clip, more_tokens))
    sampling_ms, latent = work.timed(lambda: prompted.video_or_image(networks.model, steps))
    decoding_ms, pixels = work.timed(lambda: _decode(networks.vae, latent))
    return (encoding_ms, sampling_ms, decoding_ms), pixels


def _encode(work: Workload, clip: Any, more_tokens: int) -> Tensor:
    request = REQUESTS[work.options.arch]
    tokens = (work.options.tokens or request.prompt[0]) + more_tokens
    return as_a_node(STAGES[str(request.encoder)].runs["encode"][0], clip, (tokens,))


def _decode(vae: Any, latent: Tensor) -> Tensor:
    return as_a_node(type(vae).decode, vae, latent)
