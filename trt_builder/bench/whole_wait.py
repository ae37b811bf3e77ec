"""From a new prompt to pixels, with the loaders that the switch puts in."""

import functools
import statistics
from typing import Any

from torch import Tensor

from .fixtures.comfyui_stages import STAGES
from .meters import measuring, take_turns
from .options import OURS, STOCK
from .pixels import Decoders
from .stages import as_a_node, holders_of, settle
from .transformers import REQUESTS
from .workload import Result, Workload

_MORE_TOKENS = 7


def whole_wait(work: Workload, models: dict[str, Any], decoders: Decoders) -> Result:
    """Each round has a prompt of another length, unless the model pads its prompts."""
    options, request = work.options, REQUESTS[work.options.arch]
    clips = holders_of(str(request.encoder), options, work.checkpoint.parent)
    times: dict[str, list[tuple[float, ...]]] = {way: [] for way in clips}
    more = [_MORE_TOKENS * (at + 1) * (not request.pads_prompts) for at in range(options.rounds)]
    prompted = [work.with_prompts(work.seeded_prompts(each)) for each in more]

    def encode(way: str, more_tokens: int = 0) -> Tensor:
        tokens = (options.tokens or request.prompt[0]) + more_tokens
        return as_a_node(STAGES[str(request.encoder)].runs["encode"][0], clips[way], (tokens,))

    def image(way: str) -> Tensor:
        at = len(times[way])
        encoding_ms, _ = work.timed(lambda: encode(way, more[at]))
        sampling_ms, latent = work.timed(lambda: prompted[at].video_or_image(models[way]))
        decoding_ms, pixels = work.timed(lambda: decoders.decode(way, latent))
        times[way].append((encoding_ms, sampling_ms, decoding_ms))
        return pixels

    settle(functools.partial(encode, OURS), options)
    encode(STOCK)
    with measuring("the whole wait"):
        runs = {way: functools.partial(image, way) for way in clips}
        ways = take_turns(runs, options.rounds, work.device, lambda way: work.sample(models[way], 1))
    for way, row in ways.items():
        for stage, each in zip(("encoding", "sampling", "decoding"), zip(*times[way], strict=True), strict=True):
            row[f"{stage}_ms"] = round(statistics.median(each), 1)
    return {"ways": ways, "speedup_vs_stock": round(ways[STOCK]["image_ms"] / ways[OURS]["image_ms"], 3)}
