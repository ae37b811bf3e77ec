"""Sends the calls of a diffusers UNet through an accelerator."""

import inspect
import math
import time
import types
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ... import backends
from ...backends.fused import check_precision
from ...build.jobs import JOBS
from ...build.request import Request
from ...errors import BadProfile, TRTBuilderError
from ...host import Host
from ...profiles import PIXELS_PER_LATENT, Profile
from ...runtime.accelerator import Accelerator
from ...runtime.call import Call
from ...runtime.choice import Chooser, Preferences
from ...runtime.report import Report
from ...store import Spec, Store
from ...store.manifest import DEFAULT_PRECISION
from .describe import describe, find_unet

_ATTRIBUTE = "_trt_builder"
_RENAMED = {"sample": "latent", "encoder_hidden_states": "prompt"}
_TENSOR_ARGUMENTS = {
    *_RENAMED,
    "timestep",
    "class_labels",
    "timestep_cond",
    "added_cond_kwargs",
    "down_block_additional_residuals",
    "mid_block_additional_residual",
    "down_intrablock_additional_residuals",
}
# Nothing says when a script has finished, so it counts as busy for this long after each call.
_BUSY_SECONDS = 2.0


class _Activity:
    until = 0.0


HOST = Host("diffusers", busy=lambda: time.monotonic() < _Activity.until)


def accelerate(
    pipeline_or_unet: Any,
    profile: Profile | None,
    backend: str,
    wait: bool,
    store: Store | None = None,
    precision: str = DEFAULT_PRECISION,
) -> None:
    unet = find_unet(pipeline_or_unet)
    if profile is not None and not isinstance(profile, Profile):
        raise BadProfile(f"profile is {profile!r}. Make one with trt_builder.Profile.of(width, height).")
    adapter = vars(unet).get(_ATTRIBUTE)
    if "forward" in vars(unet) and adapter is None and vars(unet)["forward"] != types.MethodType(_forward, unet):
        raise TRTBuilderError(
            "Something else, such as CPU offload, has replaced this UNet's forward. Call accelerate() without it."
        )
    architecture, store = describe(unet), store or Store.default()
    profile = profile or _usual_profile(unet)
    environment = backends.environment(backend, unet.device, architecture.dtype)
    check_precision(precision, unet.device, architecture.dtype)
    spec = Spec(architecture, profile, profile.usual_call, environment, precision=precision)
    job = JOBS.build(Request.of(spec, store, HOST, unet.device), HOST)
    if wait:
        job.wait()
    if adapter is None:
        unet.forward = types.MethodType(_forward, unet)
    else:
        adapter.accelerator.release()
    vars(unet)[_ATTRIBUTE] = _Adapter(unet, store, Preferences(backend=backend, precision=precision))


def report(pipeline_or_unet: Any) -> Report:
    adapter = vars(find_unet(pipeline_or_unet)).get(_ATTRIBUTE)
    if adapter is None:
        raise TRTBuilderError("This UNet is not accelerated. Call trt_builder.accelerate() on it first.")
    return adapter.accelerator.report


def _usual_profile(unet: Any) -> Profile:
    size = unet.config.sample_size or 64
    height, width = (size, size) if isinstance(size, int) else size
    return Profile.of(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT)


def _forward(unet: Any, *args: Any, **kwargs: Any) -> Any:
    adapter = vars(unet).get(_ATTRIBUTE)
    if adapter is None:
        return type(unet).forward(unet, *args, **kwargs)
    _Activity.until = math.inf
    try:
        return adapter.forward(*args, **kwargs)
    finally:
        _Activity.until = time.monotonic() + _BUSY_SECONDS


class _Adapter:
    def __init__(self, unet: Any, store: Store, preferences: Preferences) -> None:
        self._unet, self._store, self._preferences = unet, store, preferences
        self._signature = inspect.signature(type(unet).forward)
        self._size = torch.Size()
        self._first_timestep = self._last_timestep = -math.inf
        self.accelerator = self._new_accelerator()

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the UNet has other weights, so it runs in PyTorch until it is accelerated itself."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

        unet = self._unet
        given = self._signature.bind(unet, *args, **kwargs).arguments
        given = {name: value for name, value in list(given.items())[1:] if not _is_empty(value)}
        return_dict = given.pop("return_dict", True)
        self._follow(given["sample"].shape[2:], given["timestep"])

        def forward(inputs: dict[str, Any]) -> Tensor:
            rest = {name: value for name, value in inputs.items() if name not in _RENAMED.values()}
            latent, prompt = inputs["latent"], inputs["prompt"]
            return type(unet).forward(unet, latent, encoder_hidden_states=prompt, **rest, return_dict=False)[0]

        inputs = {"prompt": None, **{_RENAMED.get(name, name): value for name, value in given.items()}}
        if obstacle := _obstacle(given):
            output = self.accelerator.ran_in_pytorch(forward(inputs), obstacle)
        else:
            # A number, or a tensor on the CPU, would be frozen into the CUDA graph.
            inputs["timestep"] = torch.as_tensor(inputs["timestep"]).to(given["sample"].device)
            output = self.accelerator.run(Call(forward, inputs, guided=given.keys() == {*_RENAMED, "timestep"}))
        return UNet2DConditionOutput(sample=output) if return_dict else (output,)

    def _follow(self, size: torch.Size, timestep: Any) -> None:
        """Keep up with `.to()`, and tell where a new image starts: within one, the size stays and timesteps fall."""
        weight, chooser = self._unet.conv_in.weight, self.accelerator.chooser
        if (weight.device, weight.dtype) != (chooser.device, getattr(torch, chooser.architecture.dtype)):
            self.accelerator.release()
            self.accelerator = self._new_accelerator()
        now = float(torch.as_tensor(timestep).flatten()[0])
        if size != self._size or now > self._last_timestep or now >= self._first_timestep:
            self._size, self._first_timestep = size, now
            self.accelerator.next_image()
        self._last_timestep = now

    def _new_accelerator(self) -> Accelerator:
        unet = self._unet
        return Accelerator(unet, Chooser(self._store, describe(unet), HOST, unet.device, self._preferences))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _obstacle(given: dict[str, Any]) -> str | None:
    for name, value in given.items():
        plain = name == "timestep" or all(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        if name not in _TENSOR_ARGUMENTS or not plain:
            return f"Engines do not take this {name}."
    return None
