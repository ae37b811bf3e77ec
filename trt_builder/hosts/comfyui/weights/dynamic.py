"""Leases under dynamic VRAM, ComfyUI's default.

Each larger layer has one address for good, in a range whose pages are mapped by a fault and unmapped by an eviction.
A fault pins them, and its signature changes whenever they have been mapped anew. All of this is private to the host.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ....core.errors import NotCovered, NotCoveredNow
from ....core.host import Host
from ....core.reasons import Code
from ....cuda.torch_api import copy_each
from ....weights.formats import is_packed, is_plain, unpacked
from ....weights.layout import bindable, is_bindable
from ....weights.lease import Lease, Lender, Weights, stored, tables_of
from ..private_api import DYNAMIC_VRAM, missing, require
from .casts import PAIR, Casts, forget, has_loras, named
from .classic import PATCH_LISTS, PLAIN_SETTINGS
from .loras import Merger
from .pinned import KEPT
from .travelling import TravellingLayers

# The host gives layers up to this size no address, and puts them on the card anew for each image.
_UNPAGED_BYTES = 16 << 10
_MAX_COPIED_BYTES = 1 << 20
_MAX_GAP = 1024


class DynamicWeights(Lender):
    patch_lists = PATCH_LISTS
    bookkeeping = frozenset(
        ("_v", "_v_signature", "_v_weight", "_v_bias", "_v_relayout", "_v_block", "_v_block_faulted")
    )
    bookkeeping |= {"_prefetch", "_pins", "_pin_state", "comfy_patched_weights", KEPT}
    bookkeeping |= {"weight_lowvram_function", "bias_lowvram_function"}

    def __init__(self, host: Host, device: torch.device, dtype: torch.dtype, model: nn.Module) -> None:
        """`dtype` is what the host's `model` computes in."""
        self.host, self.device, self.dtype = host, device, dtype
        self.room = math.inf
        """The bytes that may be pinned at once, without starving the rest of the image."""
        self.turned: set[Any] = set()
        self.merger, alive = Merger(device, dtype), weakref.ref(model)
        self.casts = Casts(functools.partial(_dtype_of, dtype), self.merger)
        self.travelling = TravellingLayers(
            self.casts, device, lambda: getattr(alive(), "current_weight_patches_uuid", None)
        )

    def lease(self, layers: Sequence[nn.Module]) -> Lease:
        require(DYNAMIC_VRAM)
        return DynamicLease(self, [layer for layer in layers if tables_of([layer])])

    def state(self, layers: Sequence[nn.Module]) -> Callable[[bool], Any]:
        """Return a look at the weights' shapes and pages. Leases follow them wherever the host moves them."""
        tables, states = tables_of(layers), [vars(layer) for layer in layers if layer._parameters]

        def look(thorough: bool) -> Any:
            shapes = thorough and [w.shape for table in tables for w in table.values() if w is not None]
            return shapes, thorough and [state.get("_v") for state in states]

        return look

    def dtype_of(self, layer: nn.Module, name: str, weight: Tensor) -> torch.dtype:
        return _dtype_of(self.dtype, layer, name, weight)

    def end_call(self, graphs_remain: bool) -> None:
        self.travelling.prefetcher.finish(keep_slots=graphs_remain)

    def end_image(self, network: nn.Module) -> None:
        """Unpin all layers if an error inside one has left that pinned, and perhaps half filled."""
        paged: Any = (layer for layer in network.modules() if getattr(layer, "_v", None))
        first = next(paged, None)
        if first is None or missing(DYNAMIC_VRAM) or not _is_pinned(first._v[0]):
            return
        forget(layers := [first, *paged])
        for layer in layers:
            layer._v[0].unpin(*layer._v[1:])

    def restore(self) -> None:
        for layer in self.turned:
            layer._v_signature = None  # So the host fills it again, in its own layout.
        self.turned.clear()

    @property
    def is_restored(self) -> bool:
        return not self.turned


@dataclass
class _Span:
    """Layers that lie side by side, and so take one fault."""

    pages: tuple[Any, int, int]
    layers: list[Any]
    signature: Any = None
    fills: list[Any] = field(default_factory=list)
    """The signature of each layer's last fill. The host drops it when a LoRA changes."""

    def is_as_filled(self, signature: Any, unchanged: bool) -> bool:
        from comfy_aimdo.model_vbar import vbar_signature_compare

        fills = map(operator.attrgetter("_v_signature"), self.layers)
        same_pages = vbar_signature_compare(signature, self.signature)
        return same_pages and (unchanged or all(map(operator.is_, fills, self.fills)))


class DynamicLease(Lease):
    plain_settings = PLAIN_SETTINGS

    def __init__(self, lender: DynamicWeights, layers: Sequence[Any]) -> None:
        self._lender = lender
        paged = dict.fromkeys(x for x in layers if getattr(x, "_v", None) and not x.weight.is_cuda)
        self._patched = [layer for layer in layers if lender.host.patches_at_use(layer)]
        if any(layer not in paged or _is_quantised(lender, layer) for layer in self._patched):
            raise NotCovered(Code.PATCHED_AT_USE())
        self._spans = _spans_of([layer for layer in paged if layer not in self._patched])
        self._bytes = sum(span.pages[2] for span in self._spans)
        self._weights: Weights = {layer: {} for layer in layers}
        self._borrowed: Weights = {}
        """What was made for this use alone, or may move before the next."""
        self._paged_at: Hashable = None
        self._unchanged: Hashable = None
        # Small tensors move between images, so graphs read copies. Other large ones are read where they lie.
        self._copied: list[tuple[Any, str]] = []
        self._large: list[tuple[Any, str]] = []
        self._copies: list[Tensor] = []
        for layer in layers:
            for name, weight in (*layer._parameters.items(), *layer._buffers.items()):
                if weight is not None and not (layer in paged and name in PAIR):
                    self._add_loose(layer, name, weight)

    def fits(self) -> bool:
        from comfy_aimdo.model_vbar import vbar_fault, vbar_unpin

        if self._patched or self._bytes > self._lender.room:
            return False
        for span in self._spans:
            if vbar_fault(span.pages) is None:
                return False
            vbar_unpin(span.pages)
        return True

    @contextmanager
    def held(self, unchanged: Hashable = None) -> Iterator[None]:
        same = unchanged is not None and unchanged == self._unchanged
        with ExitStack() as stack:
            stack.callback(self._borrowed.clear)
            absent = [*self._patched, *self._pin(stack, same)]
            brought = self._borrow_absent(absent, stack) if absent else ()
            if not same:
                copy_each(self._copies, [each for place in self._copied for each in _tensors_at(*place).values()])
            self.streamed = sum(each.nbytes for layer in absent for each in self._borrowed[layer].values())
            self._unchanged, large = unchanged, self._borrow_large()
            if self._paged_at is None:
                self._paged_at = hash(tuple(w.data_ptr() for own in self._weights.values() for w in own.values()))
            self.addresses = None if brought is None or large is None else (self._paged_at, large, brought)
            yield

    def weights(self) -> Weights:
        return self._weights | {layer: self._weights[layer] | own for layer, own in self._borrowed.items()}

    def _add_loose(self, layer: Any, name: str, weight: Tensor) -> None:
        lender, tensors = self._lender, unpacked(name, weight)
        small = sum(each.nbytes for each in tensors.values()) <= _MAX_COPIED_BYTES
        (self._copied if small else self._large).append((layer, name))
        for key, each in tensors.items() if small else ():
            copy = torch.empty(each.shape, dtype=lender.dtype_of(layer, key, each), device=lender.device)
            self._weights[layer][key] = copy = bindable(copy)
            self._copies.append(copy)

    def _borrow_large(self) -> Hashable:
        """Borrow the large loose tensors. Returns their addresses, unless some had to be copied."""
        lender, addresses, capturable = self._lender, [], True
        for layer, name in self._large:
            for key, each in _tensors_at(layer, name).items():
                ours = bindable(each.to(lender.device, lender.dtype_of(layer, key, each)))
                self._borrowed.setdefault(layer, {})[key], capturable = ours, capturable and ours is each
                addresses.append(ours.data_ptr())
        return tuple(addresses) if capturable else None

    def _pin(self, stack: ExitStack, unchanged: bool) -> list[Any]:
        """Have the host fill what is stale. Gives the layers for which the card has no room."""
        from comfy_aimdo.model_vbar import vbar_fault, vbar_unpin

        absent, stale = list[Any](), list[tuple[_Span, Any]]()
        for span in self._spans:
            if (signature := vbar_fault(span.pages)) is None:
                absent += span.layers
                continue
            stack.callback(vbar_unpin, span.pages)
            if not span.is_as_filled(signature, unchanged):
                span.signature = self._paged_at = None
                stale.append((span, signature))
        unfilled = self._fill([layer for span, _ in stale for layer in span.layers]) if stale else []
        for span, signature in stale:
            if not any(layer in unfilled for layer in span.layers):
                span.signature, span.fills = signature, [layer._v_signature for layer in span.layers]
        return absent + unfilled

    def _fill(self, layers: list[Any]) -> list[Any]:
        """Have the host fill layers, and return the others. Those that need its buffer go singly, to keep it small."""
        casts, unfilled = self._lender.casts, []
        ours = set(filter(casts.is_ours_to_merge, layers))
        together = [x for x in layers if casts.arrives_as_stored(x) and (x in ours or not has_loras(x))]
        for some in filter(None, [together, *([layer] for layer in layers if layer not in together)]):
            with casts.of(some, ours, once=ours) as resolve:
                unfilled += [x for x in some if x._prefetch["signature"] is None or not self._take(x, resolve(x))]
        return unfilled

    def _take(self, layer: Any, resolved: Any) -> bool:
        """Note where a layer lies that has just been filled. Returns False if plans cannot read it there."""
        paged, given = named(layer._v_weight, layer._v_bias), named(*resolved)
        if any(paged[name].dtype != given.get(name, paged[name]).dtype for name in paged):
            return False  # A weight that was replaced since the load is paged as it is, and cast at each use.
        if layer._v_weight.ndim == 4 and not is_bindable(weight := layer._v_weight):
            turned = weight.clone(memory_format=torch.channels_last)
            paged["weight"] = layer._v_weight = weight.as_strided(turned.shape, turned.stride()).copy_(turned)
            self._lender.turned.add(layer)
        self._weights[layer] |= paged
        return True

    def _borrow_absent(self, layers: list[Any], stack: ExitStack) -> Hashable:
        """Bring layers to the card for this use. Returns their addresses, if those will serve again."""
        lender = self._lender
        for layer in layers:
            if has_loras(layer) and not lender.host.rounds_inputs(layer) and _is_quantised(lender, layer):
                raise NotCoveredNow(Code.PATCHED_AT_USE())
        weights, capturable = lender.travelling.bring(layers, stack)
        for layer, own in weights.items():
            self._borrowed[layer] = {name: bindable(each) for name, each in own.items()}
            capturable = capturable and all(map(operator.is_, self._borrowed[layer].values(), own.values()))
        return (
            tuple((id(x), each.data_ptr()) for x, own in weights.items() for each in own.values())
            if capturable
            else None
        )


def _dtype_of(computes_in: torch.dtype, layer: nn.Module, name: str, weight: Tensor) -> torch.dtype:
    """Return the model's dtype, which the host notes beside a weight that has the file's."""
    own = getattr(layer, name, None)
    noted = None if own is None or is_packed(own) else getattr(layer, f"{name}_comfy_model_dtype", None)
    if noted in (None, weight.dtype):
        return weight.dtype
    unpaged = name in PAIR and sum(each.nbytes for each in stored(layer).values()) <= _UNPAGED_BYTES
    return computes_in if unpaged and hasattr(layer, "comfy_cast_weights") and noted.itemsize == 1 else noted


def _spans_of(layers: list[Any]) -> list[_Span]:
    spans: list[_Span] = []
    for layer in sorted(layers, key=lambda layer: layer._v[1]):
        vbar, start, size = layer._v
        if spans and spans[-1].pages[0] is vbar and start - sum(spans[-1].pages[1:]) < _MAX_GAP:
            spans[-1].pages = vbar, spans[-1].pages[1], start + size - spans[-1].pages[1]
            spans[-1].layers.append(layer)
        else:
            spans.append(_Span(layer._v, [layer]))
    return spans


def _is_pinned(vbar: Any) -> bool:
    return any(flags & 2 for flags in vbar.get_residency())


def _tensors_at(layer: Any, name: str) -> dict[str, Tensor]:
    return unpacked(name, layer._parameters[name] if name in layer._parameters else layer._buffers[name])


def _is_quantised(lender: DynamicWeights, layer: Any) -> bool:
    return not is_plain(lender.dtype_of(layer, "weight", stored(layer)["weight"]))
