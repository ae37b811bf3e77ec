"""ComfyUI's own transfer of paged layers to the card, with our merge of plain LoRAs in place of its own."""

import functools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ....core.overrides import replaced, with_entries
from ....weights.formats import unpacked
from ....weights.merging import Lora
from ..private_api import DYNAMIC_VRAM, missing
from .loras import Merger

PAIR = ("weight", "bias")


class Casts:
    """Serves one network."""

    def __init__(self, dtype_of: Callable[[Any, str, Tensor], torch.dtype], merger: Merger) -> None:
        """`dtype_of` is as `Lender.dtype_of`."""
        self._dtype_of, self._merger = dtype_of, merger

    def is_ours_to_merge(self, layer: Any) -> bool:
        function = getattr(layer, "weight_lowvram_function", None)
        is_alone = function and not (layer.weight_function or layer.bias_function)
        return bool(is_alone and not _may_be_reordered(layer) and self._merger.takes(layer.weight, [function]))

    def arrives_as_stored(self, layer: Any) -> bool:
        """Tell whether a layer's weight and bias are cast to no other dtype."""
        pair = ((name, getattr(layer, name)) for name in PAIR)
        return all(own is None or self._dtype_of(layer, name, own) == own.dtype for name, own in pair)

    @contextmanager
    def of(self, layers: list[Any], ours: Collection[Any], once: Collection[Any]) -> Iterator[Callable[[Any], Any]]:
        """Start the transfer. Gives a function that returns a layer's weight and bias, with its LoRAs merged.

        We merge those of `ours`. The host first pins each LoRA, for the next step, which those `once` are spared.
        """
        from comfy import model_management, model_prefetch, ops

        def resolve(layer: Any) -> Any:
            pair = [(name, getattr(layer, name)) for name in PAIR]
            own, bias_dtype = (None if x is None else self._dtype_of(layer, name, x) for name, x in pair)
            hosts = functools.partial(ops.resolve_cast_module_with_vbar, layer, own, device, bias_dtype, dtype, True)
            try:
                with nullcontext() if layer in started else _merged_once(layer):
                    return (layer in ours and self._with_our_merge(layer, own, hosts, loras.get(layer))) or hosts()
            except BaseException:
                layer._v_signature = None  # The host takes it for filled before it has merged the LoRAs.
                raise

        # Some models start the transfers for a block by themselves, and end them too.
        started, stream = [layer for layer in layers if not getattr(layer, "_prefetch", None)], None
        device, dtype = self._merger.device, self._merger.dtype
        spared = (layer for layer in started if layer in ours and layer in once)
        loras = {x: self._merger.on_the_card(x.weight, [x.weight_lowvram_function]) for x in spared}  # They go first.
        try:
            with ExitStack() as hidden:
                for layer in loras:
                    hidden.enter_context(replaced(layer, weight_lowvram_function=None))
                stream = ops.cast_modules_with_vbar(started, dtype, device, dtype, device.type == "cuda")
            model_management.sync_stream(device, stream)
            yield resolve
        finally:
            model_prefetch.cleanup_prefetched_modules(None, started)
            if stream is not None:
                stream.wait_stream(model_management.current_stream(device))

    def _with_our_merge(self, layer: Any, dtype: Any, resolve: Callable[[], Any], loras: list[Lora] | None) -> Any:
        """Return the weight and bias of a layer that has just arrived in this dtype, and else None."""
        arrival, functions = layer._prefetch, [layer.weight_lowvram_function]
        if arrival["resident"] or arrival["cast_geometry"][0].dtype != dtype:
            return None
        with replaced(layer, weight_lowvram_function=None):
            weight, bias = resolve()
        self._merger.merge(weight, functions, loras)
        return weight, bias


def after_error(error: BaseException) -> None:
    """Drop what a cast of the host's has left half done, which it would take for whole from then on.

    A layer keeps pointing into a buffer that the next one reuses, and a transfer also fills a copy in pinned RAM.
    """
    from comfy import model_management

    inside = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    casts = "cast_modules_with_vbar", "resolve_cast_module_with_vbar", Casts._with_our_merge.__name__
    if inside.isdisjoint(casts) or missing(DYNAMIC_VRAM):
        return
    model_management.synchronize()
    for patcher in (each for each in model_management.loaded_models() if each.is_dynamic()):
        forget([layer for layer in patcher.model.modules() if getattr(layer, "_prefetch", None)])
        if casts[0] in inside:
            patcher.unpin_all_weights()


def forget(layers: list[Any]) -> None:
    """Mark some layers as stale, so that the host fills them anew."""
    for layer in layers:
        layer._v_signature = None
        sys.modules["comfy.model_prefetch"].cleanup_prefetched_modules(None, [layer])


def has_loras(layer: Any) -> bool:
    return any(getattr(layer, f"{name}_lowvram_function", None) for name in PAIR)


def named(*pair: Any) -> dict[str, Tensor]:
    """Return a weight and a bias as plain tensors."""
    given = ((name, weight) for name, weight in zip(PAIR, pair, strict=True) if weight is not None)
    return {key: each for name, weight in given for key, each in unpacked(name, weight).items()}


def _may_be_reordered(layer: Any) -> bool:
    """Tell whether the host would lay a weight out for another kernel, if it saw no LoRA on it."""
    return getattr(layer, "comfy_gemv_optimized", False)


@contextmanager
def _merged_once(layer: Any) -> Iterator[None]:
    """Have a layer that the host has fetched into its buffer count as paged, for as long as it lies there.

    Else each use would merge its LoRAs into that buffer again, and a check or a fallback is a second use.
    """
    arrival = layer._prefetch
    in_the_buffer = arrival["signature"] is None and not arrival["resident"] and not arrival["needs_cast"]
    if not (in_the_buffer and has_loras(layer)):
        yield
        return
    with with_entries(arrival, {"signature": object()}):
        yield
    layer._v_signature = None
