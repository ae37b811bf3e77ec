"""A copy of a VAE that decodes and encodes on engines."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.errors import BuildFailed
from ...core.policy import USE_PYTORCH
from ...models.parts import stand_in
from ...runtime.accelerator import Accelerator
from ...runtime.autoencoder import image_size, run_each_image
from ...runtime.choice import Chooser, Preferences
from ...runtime.guards.patches import patch_on
from ...service.jobs import JOBS
from ...service.orders import Target
from . import running
from .building import wait_for
from .describe import describe_vae
from .memory import bound_network, releasing_clone
from .status import Status, passing_through


def vae_with_engines(vae: Any, preferences: Preferences, wait: bool, node_id: str | None = None) -> Any:
    """The VAE itself, if engines can do nothing for it."""
    with passing_through(node_id):
        return _on_engines(getattr(vae, "trt_builder_source", vae), preferences, wait, Status(node_id))
    return vae


def _on_engines(vae: Any, preferences: Preferences, wait: bool, status: Status) -> Any:
    architectures, ours, halves = describe_vae(vae), copy.copy(vae), {}
    patcher = releasing_clone(vae.patcher)
    for name, architecture in architectures.items():
        chooser = Chooser(Target(architecture, running.host(), vae.device, running.store()), preferences)
        network = bound_network(patcher, getattr(patcher.model, name), chooser)
        halves[name] = _Half(Accelerator(network, chooser), name, wait, status)
    # Other VAEs share these layers, so only stand-ins get another forward.
    stand_ins = {name: stand_in(half.accelerator.network.module, forward=half.call) for name, half in halves.items()}
    ours.patcher, ours.first_stage_model = patcher, stand_in(patcher.model, **stand_ins)
    ours.__class__ = _with_images(vae.__class__)
    ours.trt_builder_halves, ours.trt_builder_source = halves, vae
    return ours


@functools.cache
def _with_images(base: type) -> type:
    """The VAE's class, with each of its jobs as one image of an accelerator."""

    def method(name: str, half: str) -> Callable[..., Any]:
        def run(vae: Any, *args: Any, **kwargs: Any) -> Any:
            work = functools.partial(getattr(base, name), vae, *args, **kwargs)
            return vae.trt_builder_halves[half].image(work, tiled="tiled" in name)

        return run

    names = {f"{verb}{end}": f"{verb}r" for verb in ("decode", "encode") for end in ("", "_tiled", "_tiled_")}
    methods = {name: method(name, half) for name, half in names.items()}
    # A node that copies a VAE means to change it, so the copy runs in PyTorch.
    methods["__deepcopy__"] = lambda vae, memo: copy.deepcopy(vae.trt_builder_source, memo)
    return type(base.__name__, (base,), methods)


class _Half:
    def __init__(self, accelerator: Accelerator, name: str, wait: bool, status: Status) -> None:
        self.accelerator, self._wait, self._status = accelerator, wait, status
        self._name = name

    def image(self, work: Callable[[], Any], tiled: bool) -> Any:
        chooser = self.accelerator.chooser
        preferences = chooser.preferences
        if tiled:  # Tiles come in many sizes, none of which is worth a build.
            chooser.preferences = replace(preferences, when_no_engine_fits=USE_PYTORCH)
        try:
            return self._status.render(self.accelerator, work)
        finally:
            chooser.preferences = preferences

    def call(self, x: Tensor, **rest: Any) -> Tensor:
        accelerator, network = self.accelerator, self.accelerator.network.module
        if rest or x.ndim != 4 or patch_on(network, "comfy"):
            return accelerator.in_pytorch(lambda: network.forward(x, **rest), "The VAE is patched, or has options.")
        size, chooser = image_size(self._name, x), accelerator.chooser
        if self._wait and isinstance(chooser.choose(size), str) and (name := chooser.being_built(size)):
            for job in [job for job in JOBS.pending(chooser.target.store) if job.name == name]:
                with suppress(BuildFailed):  # The next choice names the failure.
                    wait_for(job)
            chooser.next_image()
        with torch.no_grad():
            return run_each_image(accelerator, self._name, network, x)
