"""A copy of a VAE that decodes and encodes on engines."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....core.errors import BuildFailed
from ....core.reasons import Reason
from ....cuda.downloads import filled_in_the_background
from ....models.layers import stand_in
from ....runtime.accelerator import Accelerator
from ....runtime.guards.patches import patch_on
from ....runtime.selection import EngineSelector, Preferences
from ....service.jobs import JOBS
from ....service.orders import Target
from ...vaes import image_size, run_each_image, run_half
from .. import running
from ..panel.node_states import begin
from ..panel.status import Status, passing_through
from ..weights.memory import bound_network, releasing_clone
from ..weights.reloading import shorten_loads
from .building import wait_for
from .describe_vae import describe_vae
from .holders import SOURCE, holder_with_engines
from .pixels import with_pixels_on_the_card


def vae_with_engines(vae: Any, preferences: Preferences, node_id: str | None = None) -> Any:
    """Return a copy of a VAE that runs on engines, or the VAE itself if they can do nothing for it."""
    begin(node_id)
    with passing_through(node_id):
        return _on_engines(getattr(vae, SOURCE, vae), preferences, Status(node_id))
    return vae


def _on_engines(vae: Any, preferences: Preferences, status: Status) -> Any:
    if not (architectures := describe_vae(vae, host := running.host())):
        return holder_with_engines(vae, preferences, status)
    # A half waits for its builds between two calls, where a whole video's are ordered together.
    ours, halves, wait, preferences = copy.copy(vae), {}, preferences.wait, replace(preferences, wait=False)
    patcher, changes = releasing_clone(vae.patcher), dict[str, Any]()
    for name, architecture in architectures.items():
        selector = EngineSelector(Target(architecture, host, vae.device, running.store()), preferences)
        network = bound_network(patcher, getattr(patcher.model, name), selector)
        half = halves[name] = _Half(Accelerator(network, selector), name, wait, status)
        if not architecture.is_image_vae:
            changes[name[:-1]] = functools.partial(half.call_in_chunks, patcher.model)
        else:
            changes[name] = stand_in(network.module, forward=half.call)
        half.accelerator.load_ahead()
    shorten_loads(patcher, halves["decoder"].accelerator)  # One load serves both halves.
    # Other VAEs share these layers, so only stand-ins get other methods.
    ours.patcher, ours.first_stage_model = patcher, stand_in(patcher.model, **changes)
    ours.__class__ = _with_images(with_pixels_on_the_card(vae.__class__))
    ours.trt_builder_halves, ours.trt_builder_source = halves, vae
    return ours


@functools.cache
def _with_images(base: type) -> type:
    """Return a subclass of the VAE's, with each of its jobs as one image of an accelerator."""

    def method(name: str, half: str) -> Callable[..., Any]:
        def run(vae: Any, *args: Any, **kwargs: Any) -> Any:
            work = functools.partial(getattr(base, name), vae, *args, **kwargs)
            return vae.trt_builder_halves[half].image(work)

        return run

    ends = "", "_tiled", "_tiled_", "_tiled_3d"
    methods = {verb + end: method(verb + end, f"{verb}r") for verb in ("decode", "encode") for end in ends}
    # A node that copies a VAE means to change it, so the copy runs in PyTorch.
    methods["__deepcopy__"] = lambda vae, memo: copy.deepcopy(vae.trt_builder_source, memo)
    methods |= {"clone": lambda vae: vae.trt_builder_source.clone()} if hasattr(base, "clone") else {}
    return type(base.__name__, (base,), methods)


class _Half:
    def __init__(self, accelerator: Accelerator, name: str, wait: bool, status: Status) -> None:
        self.accelerator, self._name, self._wait, self._status = accelerator, name, wait, status

    def image(self, work: Callable[[], Any]) -> Any:
        result = self._status.render(self.accelerator, work)
        if not self.accelerator.in_image:
            self._wait_for_builds()
        return result

    def call(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Take the call of the half's stand-in, which has run the half's own hooks."""
        selector, module = self.accelerator.selector, self.accelerator.network.module
        if isinstance(selector.choose(image_size(self._name, x)), Reason) and self._wait_for_builds():
            selector.next_image()
        with torch.no_grad():
            if args or kwargs or patch_on(module, self.accelerator.network.host.package):
                return run_half(self.accelerator, self._name, lambda given: module.forward(given, *args, **kwargs), x)
            return run_each_image(self.accelerator, self._name, module.forward, x)

    def call_in_chunks(self, model: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        method = filled_in_the_background(getattr(model, self._name[:-1]))
        with torch.no_grad():
            return run_half(self.accelerator, self._name, lambda given: method(given, *args, **kwargs), x)

    def _wait_for_builds(self) -> bool:
        """Wait for this half's builds, if the user has asked for that. Returns whether there were any."""
        target = self.accelerator.selector.target
        pending = JOBS.pending(target.store) if self._wait else []
        own = [job for job in pending if job.request.spec.architecture.id == target.architecture.id]
        for job in own:
            with suppress(BuildFailed):  # The next choice names the failure.
                wait_for(job)
        return bool(own)
