"""Forge Neo's transformers: what kind of network one is, and where its calls are caught."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ...core.errors import NotCovered, UnsupportedModel
from ...core.host import Architecture
from ...core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from ...core.reasons import Code
from ...core.records import dtype_name
from ...models.transformers import UNKNOWN
from ...runtime.block.binding import storage_of
from ...runtime.call import Call
from ...runtime.selection import EngineSelector
from ...weights.formats import NEO_GGUF, is_linear
from ...weights.streaming import StreamedWeights
from ..config import plain_config
from ..webui.interceptor import ForwardInterceptor
from . import neo
from .online_loras import OnlineLoras

_FRAMES_PER_LATENT = 4
_PIXELS_BY_CHANNELS = {3: 1, 128: 16}


class NeoWeights(StreamedWeights):
    """Layers that Neo patches at each use are call-outs, or have `OnlineLoras`. So all others travel as they are."""

    patch_lists = frozenset(neo.PATCH_LISTS)

    def patched(self, layer: Any) -> dict[str, Tensor]:
        return {}


def describe(network: Any, label: str) -> Architecture:
    from backend.args import dynamic_args

    if known := TransformerInterceptor.of(network):
        return known.accelerator.selector.target.architecture
    if dynamic_args.nunchaku or not type(network).__module__.startswith("backend.nn."):
        raise UnsupportedModel(f"This {label} model runs on Nunchaku's kernels or an extension's, and gets no engine.")
    blocks, host, dtype = UNKNOWN.find_blocks(network), neo.host(), dtype_name(network.computation_dtype)
    for layer in (layer for block in blocks.values() for layer in block.modules() if is_linear(layer)):
        if type(layer.weight).__name__ == NEO_GGUF.weight_class:
            _settle(layer, network.computation_dtype)
    try:
        storage = storage_of(blocks, dtype, host, NeoWeights(host, torch.device("cpu")))
    except NotCovered as error:
        raise UnsupportedModel(f"In this {label} model, {error}.") from error
    if not storage:
        raise UnsupportedModel(f"This {label} model has no repeated blocks.")
    config: dict[str, Any] = {"network": f"{type(network).__module__}.{type(network).__name__}", "storage": storage}
    config["arguments"] = plain_config(network.config, type(network), ())
    return Architecture("forge", UNKNOWN.name, label, dtype, config)


def _settle(layer: Any, dtype: torch.dtype) -> None:
    """Give a GGUF layer its sizes, and the dtypes that its first call would, so that its block keeps its kind."""
    from backend.operations_gguf import dequantize_tensor

    layer.out_features, layer.in_features = layer.weight.shape
    for name, weight in list(layer.named_parameters()):
        if weight.dtype != dtype and (name == "bias" or weight.gguf_cls is None):
            setattr(layer, name, torch.nn.Parameter(dequantize_tensor(weight).data.to(dtype), requires_grad=False))


class TransformerInterceptor(ForwardInterceptor):
    """Its `calls` tell the weights apart: they return a value that changes with the LoRAs."""

    def __init__(self, network: Any, selector: EngineSelector, calls: Callable[[], Hashable]) -> None:
        super().__init__(network, selector, calls, NeoWeights(selector.target.host, selector.target.device))
        self._loras: OnlineLoras | None = None

    def settle(self) -> None:
        self._loras = None
        super().settle()

    def release(self, plans_too: bool = True) -> None:
        self._loras = None
        super().release(plans_too)

    def _call(self, *args: Any, **kwargs: Any) -> Tensor:
        accelerator, original = self.accelerator, functools.partial(self.network._call_impl, *args, **kwargs)
        if not (args and isinstance(latent := args[0], Tensor) and latent.ndim > 3):
            return accelerator.in_pytorch(original, Code.UNUSUAL_CALL())
        network, weights = accelerator.network, self._calls()  # type: ignore[call-arg]
        self._loras = self._loras or OnlineLoras(self.network, network.device, getattr(torch, network.dtype))
        attention = network.host.attention({})
        facts: Any = {"device": latent.device, "dtype": latent.dtype, "weights": weights, "shape": _size_of(latent)}
        with self._loras.as_hooks():
            return accelerator.run(
                Call(original=original, attention=attention if callable(attention) else None, **facts)
            )


def _size_of(latent: Tensor) -> CallShape:
    """Return a call's shape, for names and reports."""
    height, width = (side * _PIXELS_BY_CHANNELS.get(latent.shape[1], PIXELS_PER_LATENT) for side in latent.shape[-2:])
    frames = (latent.shape[2] - 1) * _FRAMES_PER_LATENT + 1 if latent.ndim == 5 else 1
    return CallShape(len(latent), width, height, USUAL_TOKENS, frames)
