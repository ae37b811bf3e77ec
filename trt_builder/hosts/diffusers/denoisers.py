"""The calls of a UNet and of a ControlNet. A ControlNet's blocks are of its UNet's kinds, and use its engines."""

import functools
import inspect
import math
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.reasons import Code, Reason
from ...cuda.torch_api import tree_leaves
from ...runtime.guards.fingerprint import Fingerprint
from ...runtime.guards.patches import patch_of_class
from ...runtime.unet.call import UNetCall
from .int8_copies import Int8Copies
from .interceptor import ForwardInterceptor
from .lora import LoraLayers

_RENAMED = {"sample": "latent", "encoder_hidden_states": "prompt"}
_PLAIN_INPUTS = {"latent", "prompt", "timestep"}
_TENSOR_INPUTS = _PLAIN_INPUTS | {
    "class_labels",
    "timestep_cond",
    "added_cond_kwargs",
    "down_block_additional_residuals",
    "mid_block_additional_residual",
    "down_intrablock_additional_residuals",
    "controlnet_cond",
    "conditioning_scale",
}

_signature = functools.cache(inspect.signature)


class Denoiser(ForwardInterceptor):
    """A network that is called at each step, and may have LoRAs."""

    def __init__(self, network: Any, *args: Any) -> None:
        super().__init__(network, *args)
        self._loras, self._size = LoraLayers(network), torch.Size()
        self._first_timestep = self._last_timestep = -math.inf

    def release(self, plans_too: bool = True) -> None:
        self._loras.drop()
        super().release(plans_too)

    def before_a_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        if self._loras.holds_copies:
            self.release(plans_too=False)
        super().before_a_move(convert)

    def arguments_of(self, args: Any, kwargs: Any) -> dict[str, Any]:
        given = _signature(type(self.network).forward).bind(None, *args, **kwargs).arguments
        return dict(list(given.items())[1:]) | kwargs

    def loras_merged(self, given: dict[str, Any]) -> AbstractContextManager[bool]:
        """See `LoraLayers.merged`."""
        tables = [table for name, table in given.items() if name.endswith("attention_kwargs") and table]
        scale = next((table["scale"] for table in tables if "scale" in table), 1.0)
        if torch.is_grad_enabled() or self.accelerator.network.executor.out_of_memory:
            self._loras.drop()
            return self._loras.bypassed()
        return self._loras.merged(scale, self.accelerator.network.device, self.frozen)

    def notice_new_image(self, size: torch.Size, timestep: Any) -> None:
        """Start a new image if the size has changed or the timestep has risen, unless a pipeline says where."""
        if self.in_pipeline:
            return
        now = float(torch.as_tensor(timestep).flatten()[0])
        if size != self._size or now > self._last_timestep or now >= self._first_timestep:
            self._size, self._first_timestep = size, now
            self.next_image()
        self._last_timestep = now


class UNet(Denoiser):
    def __init__(self, network: Any, *args: Any) -> None:
        super().__init__(network, *args)
        self._guided: dict[torch.Size, bool] = {}

    def next_image(self) -> None:
        super().next_image()
        self._guided.clear()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if foreign := patch_of_class(type(self.network), "diffusers"):
            return self._by_block(foreign, args, kwargs)
        given = self.arguments_of(args, kwargs)
        return_dict = given.pop("return_dict", True)
        given = {name: value for name, value in given.items() if not _is_empty(value)}
        self.notice_new_image(given["sample"].shape[2:], given["timestep"])
        with self.loras_merged(given) as loras_act:
            outputs = self.accelerator.run(self._call(given, loras_act))
        return self._as_object(outputs) if return_dict else outputs

    def _by_block(self, because: Reason, args: Any, kwargs: Any) -> Any:
        """Run a subclass's own forward, once and with its arguments as they came."""
        given = dict(zip(("sample", "timestep", "encoder_hidden_states"), args, strict=False)) | kwargs
        original, latent = functools.partial(self.own_forward, *args, **kwargs), given.get("sample")
        if not isinstance(latent, Tensor):
            return self.accelerator.in_pytorch(original, Code.NOT_A_UNET_CALL())
        self.notice_new_image(latent.shape[2:], given.get("timestep", 0))
        inputs = {"latent": latent, "prompt": given.get("encoder_hidden_states")}
        with self.loras_merged(given):
            call = UNetCall.of(self._with_inputs, inputs, weights=self.weights(), original=original, patch=because)
            return self.accelerator.run(call)

    def _call(self, given: dict[str, Any], loras_act: bool) -> UNetCall:
        inputs: dict[str, Any] = {"prompt": None, **{_RENAMED.get(name, name): value for name, value in given.items()}}
        if not loras_act and inputs.get("cross_attention_kwargs", {}).keys() == {"scale"}:
            del inputs["cross_attention_kwargs"]
        for name in inputs.keys() & {"timestep", "conditioning_scale"}:
            inputs[name] = _on_device(inputs[name], inputs["latent"].device)
        original = functools.partial(self.own_forward, **{"encoder_hidden_states": None, **given}, return_dict=False)
        hints: dict[str, Any] = {"prompt": self.frozen, "frozen": self.frozen}
        call = UNetCall.of(
            self._with_inputs, inputs, weights=self.weights(), original=original, patch=_patch(inputs), **hints
        )
        if inputs.keys() != _PLAIN_INPUTS or len(inputs["latent"]) % 2:
            return call
        # Looked at, not guessed: a wrong guess would change the route, and so the last bits, of later images.
        if (shape := inputs["latent"].shape) not in self._guided:
            self._guided[shape] = not call.halves_differ()
        return replace(call, guided=self._guided[shape])

    def _with_inputs(self, inputs: dict[str, Any]) -> Any:
        rest = {name: value for name, value in inputs.items() if name not in _RENAMED.values()}
        return self.own_forward(inputs["latent"], encoder_hidden_states=inputs["prompt"], **rest, return_dict=False)

    def _as_object(self, outputs: Any) -> Any:
        module = inspect.getmodule(type(self.network))
        return getattr(module, "UNet2DConditionOutput" if len(outputs) == 1 else "ControlNetOutput")(*outputs)


class Int8Denoiser(Denoiser):
    """One whose linear layers give way to copies in INT8."""

    def __init__(self, network: Any, *args: Any) -> None:
        super().__init__(network, *args)
        self._copies = Int8Copies(network, functools.partial(self.release, plans_too=False))
        vars(network)["apply"] = types.MethodType(_apply_to_originals, network)

    def leave(self) -> None:
        self._copies.bring_back()
        del vars(self.network)["apply"]
        super().leave()

    def before_a_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._copies.drop()
        super().before_a_move(convert)

    def weights(self) -> Hashable:
        return Fingerprint(hash((super().weights(), self._copies.values)))

    @contextmanager
    def loras_merged(self, given: dict[str, Any]) -> Iterator[bool]:
        """Put the INT8 copies in place. A merged copy would be in 16 bits, so LoRAs that are not fused stay so."""
        with self._copies.in_place(self.accelerator.network.device, self.frozen), self._loras.bypassed() as loras_act:
            yield loras_act


class Int8UNet(Int8Denoiser, UNet):
    pass


def _apply_to_originals(network: Any, change: Callable[[Any], None]) -> Any:
    """Apply a function with the original weights back in place. LoRAs are fused through this."""
    if denoiser := Int8Denoiser.of(network):
        denoiser._copies.bring_back()
    return type(network).apply(network, change)


def _on_device(value: Any, device: torch.device) -> Any:
    """Put a number or a tensor on the card. From the CPU, it would be frozen into the CUDA graph."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float32, device=device)
    return value.to(device) if isinstance(value, Tensor) else value


def _is_empty(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, dict) and not value)


def _patch(inputs: dict[str, Any]) -> Reason | None:
    for name, value in inputs.items():
        tensors = name in _TENSOR_INPUTS and all(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        if not tensors and name != "guess_mode":
            return Code.UNKNOWN_ARGUMENT(name)
    return None
