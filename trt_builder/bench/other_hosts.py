"""The UNet class of WebUI or of Forge, through its adapter. The rest of the host is not started."""

import copy
import functools
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compiler.factory import factory_for
from ..core.errors import EngineError, TRTBuilderError
from ..core.host import Architecture
from ..core.policy import STOP
from ..core.profiles import PIXELS_PER_LATENT, Profile
from ..hosts.forge import adapter as forge
from ..hosts.webui import adapter as webui
from ..hosts.webui.installs import VARIABLES, find_install
from ..hosts.webui.interceptor import ForwardInterceptor
from ..models.unet.ldm_unet import LDM_UNET
from ..models.unet.stability_unet import STABILITY_UNET
from ..runtime.selection import EngineSelector, Preferences
from ..service.jobs import JOBS
from ..service.orders import Target
from ..store import Store
from ..weights.seeded import seed_weights, seeded_tensor
from . import neo
from .fixtures.comfyui_unets import CONFIGS
from .meters import measuring, take_turns
from .options import OURS, STOCK, Options
from .tuning import finish_engines


def sd15(host: str, root: Path, dtype: str) -> tuple[Architecture, dict[str, str]]:
    """Return SD 1.5's architecture in a host, with the settings that its factory needs."""
    config = {name: value for name, value in CONFIGS["sd15"].items() if name not in ("image_size", "legacy")}
    if host == "forge":
        return Architecture(host, LDM_UNET.name, "SD 1", dtype, config), {}
    config = {name: value for name, value in CONFIGS["sd15"].items() if not name.startswith("transformer_depth")}
    config |= {"attention_resolutions": [4, 2, 1], "package": "ldm"}
    folder = root / "repositories" / "stable-diffusion-stability-ai" / "ldm"
    return Architecture(host, STABILITY_UNET.name, "SD 1", dtype, config), {"ldm": str(folder)}


def run(options: Options) -> dict[str, Any]:
    if options.host == "neo":
        return neo.run(options)
    name, root = options.host, find_install(options.host)
    if root is None or options.arch != "sd15":
        raise TRTBuilderError(f"This host is timed with --arch sd15, and with its folder in {VARIABLES[name]}.")
    sys.path += [str(root), str(root / "packages_3rdparty")] if name == "forge" else []
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    architecture, settings = sd15(name, root, "float16" if device.type == "cuda" else "float32")
    source: Any = factory_for(name, settings)
    make = source.network if name == "forge" else source.as_shipped
    stock = seed_weights(make(architecture), device)
    ours, host = copy.deepcopy(stock), replace((forge if name == "forge" else webui).host(), settings=settings)
    calls = forge.Calls(ours) if name == "forge" else functools.partial(webui.plain_call, ours)
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as folder:
        store, started = Store(Path(folder)), time.perf_counter()
        profile = Profile.of(options.width, options.height, options.batch_size)
        (target := Target(architecture, host, device, store)).build(profile, options.backend).wait()
        build_s = time.perf_counter() - started
        finish_engines(store, options.tune)
        selector = EngineSelector(target, Preferences(when_no_engine_fits=STOP))
        reports = []

        def on_engine() -> Tensor:
            interceptor = ForwardInterceptor.begin(ours, selector, calls)
            interceptor.open()
            latent = _sample(ours, options, device)
            interceptor.settle()
            reports.append(interceptor.accelerator.report)
            if reports[-1].replays != options.steps:
                raise EngineError(f"The engine did not run every step. {reports[-1]}")
            return latent

        runs = {STOCK: lambda: _sample(stock, options, device), OURS: on_engine}
        take_turns(runs, 1, device)
        with measuring("both ways in turn"):
            ways = take_turns(runs, options.rounds, device)
        (engine,) = store.engines()
        JOBS.cancel_all(store)
    environment = engine.spec.environment
    return {
        "options": options,
        "device": environment.device,
        "library": environment.library,
        "torch": str(torch.__version__),
        "ways": ways,
        "build_s": round(build_s, 1),
        "tensorrt_share": round(reports[-1].tensorrt_share, 3),
        "speedup_vs_stock": round(ways[STOCK]["image_ms"] / ways[OURS]["image_ms"], 3),
    }


@torch.no_grad()
def _sample(network: Any, options: Options, device: torch.device) -> Tensor:
    """Sample by Euler with CFG 7. WebUI calls its UNet under autocast, with a timestep of the UNet's dtype."""
    dtype, is_webui = next(network.parameters()).dtype, options.host == "webui"
    size = options.batch_size, 4, options.height // PIXELS_PER_LATENT, options.width // PIXELS_PER_LATENT
    prompts = seeded_tensor((2, 77, 768), dtype, device, 1).repeat_interleave(options.batch_size, 0)
    sigmas = [*torch.logspace(1.16, -1.5, options.steps).tolist(), 0.0]
    latent = seeded_tensor(size, torch.float32, device, 2) * sigmas[0]
    extra = {} if is_webui else {"transformer_options": {"cond_or_uncond": [1, 0]}}
    with torch.autocast("cuda") if is_webui and device.type == "cuda" else nullcontext():
        for step in range(options.steps):
            both = (torch.cat([latent] * 2) / (sigmas[step] ** 2 + 1) ** 0.5).to(dtype)
            timestep = both.new_full((len(both),), 999 * (1 - step / options.steps))
            negative, positive = network(both, timestep, context=prompts, **copy.deepcopy(extra)).float().chunk(2)
            latent = latent + (negative + 7 * (positive - negative)) * (sigmas[step + 1] - sigmas[step])
    return latent
