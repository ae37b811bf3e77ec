"""Flux and Wan in diffusers, from a prompt's embeddings to the latent: stock, with compiled blocks, and ours."""

import functools
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import EngineError
from ..core.precisions import DEFAULT_PRECISION
from ..hosts.diffusers import adapter
from ..runtime.report import Report
from ..service.jobs import JOBS
from ..store import Store
from ..weights.formats import INT8
from ..weights.seeded import seeded_tensor
from .fixtures import diffusers_pipelines as seeded
from .meters import card_time, measuring, say, take_turns
from .options import OURS, OURS_INT8, STOCK, Options
from .transformers import REQUESTS
from .tuning import finish_engines

COMPILED, TORCHAO = "compile_repeated_blocks", "compiled_torchao_int8"
Runs = Mapping[str, Callable[..., Tensor]]
"""Each way takes a number of steps, or None for all."""
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True, "num_layers": 19, "num_single_layers": 38}),
    "wan": ("WanTransformer3DModel", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}),
}


def run(options: Options, device: torch.device) -> dict[str, Any]:
    name, config = MODELS[options.arch]
    config = config | {key: options.blocks for key in config if options.blocks and key.endswith("layers")}
    network = seeded.model(name, config, device, torch.bfloat16)
    precisions = {OURS: DEFAULT_PRECISION} | ({OURS_INT8: INT8.precision} if OURS_INT8 in options.ways else {})
    has_torchao = importlib.util.find_spec("torchao") is not None
    compiled = [COMPILED, *[TORCHAO] * (OURS_INT8 in precisions and has_torchao)]
    pipelines = {way: seeded.for_embeddings(network) for way in (STOCK, *compiled, *precisions)}
    runs: Runs = {way: functools.partial(_latent, options, each, device) for way, each in pipelines.items()}
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as folder:
        store = Store(Path(folder))
        for way, precision in precisions.items():
            adapter.accelerate(pipelines[way], None, options.backend, wait=False, store=store, precision=precision)
            runs[way](2)
        say("compiling the baselines, while our engines build")
        if TORCHAO in compiled:
            seeded.in_torchaos_int8(pipelines[TORCHAO].transformer)
        for way in compiled:
            pipelines[way].transformer.compile_repeated_blocks(fullgraph=True)
            runs[way](2)
        reports = {way: functools.partial(adapter.report, pipelines[way]) for way in precisions}
        result = timed_ways(options, runs, reports, store, device)
    return result | ({"skipped": {TORCHAO: "Install torchao."}} if OURS_INT8 in precisions and not has_torchao else {})


def timed_ways(
    options: Options, runs: Runs, reports: Mapping[str, Callable[[], Report]], store: Store, device: torch.device
) -> dict[str, Any]:
    """Wait for the engines that have been ordered, and time all ways. Ours are those with `reports`."""
    finish_engines(store, options.tune)
    with measuring("all ways in turn"):
        rows = take_turns(runs, options.rounds, device, lambda way: runs[way](1))
        for way, report in ((way, read()) for way, read in reports.items()):
            if report.pytorch or report.left_out or not report.engines:
                raise EngineError(f"The engine did not run every block. {report}")
            rows[way] |= {"plan_share": round(report.plan_share, 3), "within_blocks": report.within_blocks}
        for way, row in rows.items() if device.type == "cuda" else ():
            row |= card_time(runs[way])
    for way, baseline in itertools.product(reports, (each for each in rows if each not in reports)):
        for name, key in (("speedup", "image_ms"), ("card_speedup", "card_ms")):
            rows[way] |= (
                {f"{name}_vs_{baseline}": round(rows[baseline][key] / rows[way][key], 3)} if key in rows[way] else {}
            )
    environment = store.engines()[0].spec.environment
    JOBS.cancel_all(store)
    facts = {"device": environment.device, "library": environment.library, "torch": str(torch.__version__)}
    return {"options": options, **facts, "ways": rows} | {x: rows[OURS][x] for x in rows[OURS] if "speedup" in x}


def _latent(options: Options, pipeline: Any, device: torch.device, steps: int | None = None) -> Tensor:
    def noise(*shape: int) -> Tensor:
        return seeded_tensor((options.batch_size, *shape), torch.bfloat16, device)

    request = REQUESTS[options.arch]
    given: dict[str, Any] = {"prompt_embeds": noise(*request.prompt), "guidance_scale": options.cfg or request.cfg}
    if options.arch == "flux":
        given |= {"pooled_prompt_embeds": noise(768)}
    else:
        given |= {"negative_prompt_embeds": -given["prompt_embeds"], "num_frames": options.frames}
    given |= {"width": options.width, "height": options.height, "num_inference_steps": steps or options.steps}
    return pipeline(**given, generator=torch.Generator(device).manual_seed(1), output_type="latent")[0]
