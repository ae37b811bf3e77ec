"""A transformer in Forge Neo, through its loader and sampling function: stock, and ours. No server is started."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import TRTBuilderError, summary
from ..hosts.forge import adapter as forge
from ..hosts.webui.installs import VARIABLES, find_install
from ..runtime.report import Report
from ..runtime.selection import EngineSelector, Preferences
from ..service.orders import Target
from ..store import Store
from ..weights.seeded import seeded_tensor
from .fixtures import neo_transformers as seeded
from .fixtures.comfyui_transformers import cut_to
from .options import OURS, STOCK, Options
from .transformer_pipelines import timed_ways
from .transformers import REQUESTS


def run(options: Options) -> dict[str, Any]:
    if (root := find_install("neo")) is None or (arch := options.arch) not in seeded.CLASSES:
        raise TRTBuilderError(
            f"Neo is timed with its folder in {VARIABLES['neo']}, and --arch of {', '.join(seeded.CLASSES)}."
        )
    try:
        device = seeded.start(root)
    except ImportError as error:
        raise TRTBuilderError(f"Neo does not load ({summary(error)}). Run this with its own Python.") from error
    request, config = REQUESTS[arch], seeded.config_of(arch)
    config = cut_to(config, options.blocks) if options.blocks else config
    model = seeded.load(arch, config, seeded.seeded_file(arch, config, options.file, device))
    model = seeded.with_lora(model, options.lora) if options.lora else model
    (shape,) = request.latent_shapes(options.batch_size, options.width, options.height, options.frames)
    tokens = options.batch_size, options.tokens or request.prompt[0], request.prompt[1]
    noise, prompt = (seeded_tensor(each, torch.float32, device) for each in (shape, tokens))
    reports: list[Report] = []

    def stock(steps: int | None = None) -> Tensor:
        return seeded.sample(model, noise, prompt, steps or options.steps, options.cfg or request.cfg)

    def ours(steps: int | None = None) -> Tensor:
        latent, report = on_engines(model, store, Preferences(backend=options.backend), functools.partial(stock, steps))
        reports[:] = [report]
        return latent

    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as folder:
        store = Store(Path(folder))
        stock(1)  # Neo unpacks GGUF's blocks as it loads them.
        ours(2)
        return timed_ways(options, {STOCK: stock, OURS: ours}, {OURS: lambda: reports[-1]}, store, device)


def on_engines(
    model: Any, store: Store, preferences: Preferences, sample: Callable[[], Tensor]
) -> tuple[Tensor, Report]:
    """Sample with one of Neo's models as the extension does, and return the latent with its report."""
    architecture = forge.describe(model)
    target = Target(architecture, forge.host(architecture), forge.device(), store)
    (interceptor := forge.begin(model, EngineSelector(target, preferences))).open()
    try:
        return sample(), interceptor.accelerator.report
    finally:
        interceptor.settle()
