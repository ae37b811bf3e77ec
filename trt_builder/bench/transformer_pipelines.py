"""Flux and Wan in diffusers, from a prompt's embeddings to the latent: stock, with compiled blocks, and ours."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import EngineError
from ..hosts.diffusers import adapter
from ..service.jobs import JOBS
from ..store import Store
from ..weights.seeded import seeded_tensor
from .fixtures import diffusers_pipelines as seeded
from .meters import card_time, measuring, say, take_turns
from .options import OURS, STOCK, Options
from .transformers import REQUESTS

COMPILED = "compile_repeated_blocks"
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True, "num_layers": 19, "num_single_layers": 38}),
    "wan": ("WanTransformer3DModel", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}),
}


def run(options: Options, device: torch.device) -> dict[str, Any]:
    name, config = MODELS[options.arch]
    config = config | {key: options.blocks for key in config if options.blocks and key.endswith("layers")}
    network = seeded.model(name, config, device, torch.bfloat16)
    pipelines = {way: seeded.for_embeddings(network) for way in (STOCK, COMPILED, OURS)}
    runs = {way: functools.partial(_latent, options, each, device) for way, each in pipelines.items()}
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as folder:
        store = Store(Path(folder))
        adapter.accelerate(pipelines[OURS], None, options.backend, wait=False, store=store)
        runs[OURS](2)
        say("compiling the baseline, while our engine builds")
        pipelines[COMPILED].transformer.compile_repeated_blocks(fullgraph=True)
        runs[COMPILED](2)
        for job in JOBS.pending(store):
            job.wait()
        with measuring("the tactics"):
            JOBS.wait_for_tuning(store) if options.tune else JOBS.cancel_all(store)
        with measuring("all ways in turn"):
            rows = take_turns(runs, options.rounds, device, lambda way: runs[way](1))
            if (report := adapter.report(pipelines[OURS])).pytorch or report.notes or not report.engines:
                raise EngineError(f"The engine did not run every block. {report}")
            for way, row in rows.items():
                row |= card_time(runs[way])
        environment = store.engines()[0].spec.environment
        JOBS.cancel_all(store)
    facts = {"device": environment.device, "library": environment.library, "torch": str(torch.__version__)}
    speedups = {f"speedup_vs_{x}": round(rows[x]["image_ms"] / rows[OURS]["image_ms"], 3) for x in (STOCK, COMPILED)}
    return {"options": options, **facts, "ways": rows, **speedups}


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
