"""A live network: its blocks, their bindings, and the engines that it has loaded."""

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..core.host import Architecture, Host
from ..core.precisions import PRECISIONS
from ..cuda.backlog import Backlog
from ..cuda.graphs import LOCK, give_back_memory
from ..models import FAMILIES
from ..models.parts import own_forward
from ..store import Manifest, Store
from ..weights.formats import is_int8, is_packed
from ..weights.lease import Lender
from .binding import Binding
from .block.binding import TracedBinding
from .call import Call
from .dispatch import Dispatch
from .executor import Executor
from .guards.patches import find_patch, patch_of_class
from .guards.streams import keeps_to_the_stream
from .interception import OurForward, with_forwards
from .loaded import LoadedEngines
from .unet.options import option_reader

MAX_NETWORK_GRAPHS = 6
MAX_BLOCK_GRAPHS = 16
_WHOLE = "whole"


class BoundNetwork:
    """It belongs to the network, so accelerators with other engines and policies may share it."""

    def __init__(
        self, module: nn.Module, architecture: Architecture, host: Host, device: torch.device, lender: Lender
    ) -> None:
        self.module, self.host, self.device, self.lender = module, host, device, lender
        self.family, self.dtype = FAMILIES[architecture.family], architecture.dtype
        self.executor, self.engines, self.backlog = Executor(host, device), LoadedEngines(device), Backlog(device)
        self.refusals: dict[Hashable, str] = {}
        """Why an engine is not to be used with some weights and functions, by `EngineInUse.refusal_key`."""
        self.lasting_checks: dict[Hashable, Any] = {}
        """Those that outlive a reload: of each kind of block, and of weights that are known by their values."""
        self.unsuited: dict[Hashable, None] = {}
        """Traces that expect other results of a block's patches than those gave last, each with the call's sizes."""
        self.unequal_halves: set[Hashable] = set()
        """The keys of calls that looked like CFG batches, and whose halves differed."""
        self.sizes_met: dict[Hashable, None] = {}
        self.images, self.open_images = 0, 0
        # A step cache may swap the list that holds these, and still call them.
        self.first_blocks = list(self.family.find_blocks(module).values()) if self.family.block_by_block else []
        self._forwards: dict[nn.Module, OurForward] = {}
        self._enter: Callable[..., Any] | None = None
        self._alone: Hashable = None
        self.next_image()

    def next_image(self) -> None:
        self.images += 1
        self.executor.next_image()
        self.can_read = option_reader(self.module, self.host.package)
        vars(self).pop("blocks", None)
        for key, binding in list(self.executor.bindings.items()):
            if isinstance(binding, TracedBinding) and binding.patched:  # Nothing watches whether they still are.
                del self.executor.bindings[key]

    @functools.cached_property
    def blocks(self) -> dict[nn.Module, OurForward]:
        """Each with our forward for it, as of the image's first call."""
        found = [*self.first_blocks, *self.family.find_blocks(self.module).values()]
        self._forwards = {block: self._forwards.get(block) or OurForward.on(block, self._forward) for block in found}
        for key in [key for key in self.executor.bindings if key != _WHOLE and key[0] not in self._forwards]:  # type: ignore[index]
            del self.executor.bindings[key]
        return self._forwards

    @contextmanager
    def intercepted(self, enter: Callable[..., Any] | None) -> Iterator[int]:
        """Meanwhile, blocks call `enter(block, ...)`, or with None their own forward. Gives how many have another."""
        free = (
            {x: ours if enter else None for x, ours in self.blocks.items() if _is_free(x)}
            if enter or self._enter
            else {}
        )
        outer, self._enter = self._enter, enter
        try:
            with with_forwards(free):
                yield len(self._forwards) - len(free)
        finally:
            self._enter = outer

    def bind_whole(self, alone: Hashable = None) -> Binding | str:
        # The host itself changes a network in mid-image only by moving weights. Other code may do anything.
        before = self.executor.bindings.get(_WHOLE)
        self.executor.code.look()
        thorough = alone is None or alone != self._alone or bool(before and before.obstacle)
        self._alone, binding = alone, self.executor.bind(_WHOLE, self._whole_binding, thorough)
        if before and before is not self.executor.bindings.get(_WHOLE):
            self.refusals.clear()
        return binding

    @property
    def has_patched_layers(self) -> bool:
        return _WHOLE in self.executor.bindings and bool(self.executor.bindings[_WHOLE].obstacle)

    @property
    def holds_whole_graph(self) -> bool:
        return _WHOLE in self.executor.bindings and bool(self.executor.bindings[_WHOLE].graphs)

    def is_as_bound(self, alone: Hashable) -> bool:
        """Whether the whole network is known to be as it was at its last call. If so, the next look may be short."""
        binding = self.executor.bindings.get(_WHOLE)
        unchanged = binding is not None and not binding.watch.changed()
        self._alone = alone if unchanged else None
        return unchanged

    def bind_block(self, block: nn.Module, nested: bool = False) -> Binding | str:
        """Ask as the block is entered, because a wrapper may patch it for one call alone."""
        self.executor.code.look()
        return self.executor.bind((block, nested), functools.partial(self._block_binding, block, nested))

    def bind_traced(self, block: nn.Module, precision: str) -> TracedBinding | str:
        replaced = self.executor.code.look().replaced.get(type(block), {})
        facts = self.family, self.host, self.lender, self.dtype, precision, MAX_BLOCK_GRAPHS, replaced
        make = functools.partial(TracedBinding, block, *facts)
        return replaced.get("") or self.executor.bind((block, precision, *replaced), make)  # type: ignore[return-value]

    def release(self, plans_too: bool = True) -> None:
        """Free the CUDA graphs, and leave the network as it was found. The next call sets all up again."""
        with LOCK:
            in_use = bool(self.executor.bindings)
            for table in (self.executor.bindings, self.executor.copies, self.refusals, self.unequal_halves):
                table.clear()
            self.lender.end_call(graphs_remain=False)
            self.lender.restore()
            if plans_too:
                self.engines.clear()
            if in_use:
                give_back_memory(self.device)

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A patch may have kept this, and call it at any time."""
        return (self._enter or own_forward)(block, *args, **kwargs)

    def _whole_binding(self) -> Binding:
        layers, package = dict(self.module.named_modules()), self.host.package
        # What is set on the network itself wraps the call from outside, and runs as ever.
        inner = {path: layer for path, layer in layers.items() if path}
        patch = patch_of_class(type(self.module), package) or find_patch(inner, package) or self._unfit(layers)
        binding = Binding(self.module, layers, self.lender, patch, MAX_NETWORK_GRAPHS)
        for block in () if binding.obstacle else self.family.find_blocks(self.module).values():
            binding.kinds[block] = self.family.kind(block, self.lender.dtype_of)
        return binding

    def _block_binding(self, block: nn.Module, nested: bool) -> Binding:
        family, host = self.family, self.host
        layers = dict(block.named_modules()) if nested else {path[1:]: x for path, x in family.layers(block)}
        patch = find_patch(layers, host.package) or self._unfit(layers)
        binding = Binding(block, layers, self.lender, patch, MAX_BLOCK_GRAPHS)
        if binding.obstacle:
            return binding
        for each in (layer for layer in layers.values() if layer is block or family.block(layer)):
            binding.kinds[each] = family.kind(each, self.lender.dtype_of) if family.rule(each).accepts(each) else ""
        return binding

    def _unfit(self, layers: dict[str, nn.Module]) -> str | None:
        """Return why the parts that are written by hand cannot run these layers. Of all formats, they take INT8."""
        if any(self.host.preferred_attention(layer, {}) for layer in layers.values()):
            return "their file has chosen another attention"
        weights = (w for x in layers.values() for w in x._parameters.values() if w is not None and is_packed(w))
        return None if all(map(is_int8, weights)) else "their weights are quantised"


class EngineInUse:
    """One engine, for one call of a network."""

    def __init__(self, network: BoundNetwork, manifest: Manifest, store: Store, call: Call) -> None:
        self.network, self.manifest, self.engine = network, manifest, network.engines.get(manifest, store)
        self.precision, self.weights, self.attention = PRECISIONS[manifest.spec.precision], call.weights, call.attention
        self.worth_a_graph = call.worth_a_graph

    @property
    def id(self) -> Hashable:
        """Equal for as long as checks and graphs hold."""
        return self.manifest.name, self.manifest.written, self.attention, self.network.executor.code.current

    @property
    def refusal_key(self) -> Hashable:
        return self.manifest.written, self.weights, self.network.executor.code.current

    @property
    def can_be_captured(self) -> bool:
        return self.engine.can_be_captured and self.can_capture(self.attention)

    def can_capture(self, attention: Callable[..., Any] | None) -> bool:
        return not attention or keeps_to_the_stream(attention, self.network.device, getattr(torch, self.network.dtype))

    def dispatch(self, kinds: dict[nn.Module, str]) -> Dispatch:
        network = self.network
        facts = getattr(torch, network.dtype), self.attention, network.host.autocast, network.executor.copies
        return Dispatch(self.engine, kinds, *facts)

    def unknown_blocks(self, binding: Binding) -> int:
        """The first and last layers do not count: some engines have no choices for them."""
        others = (block for block, kind in binding.kinds.items() if kind not in self.engine.kinds)
        return sum(bool(self.network.family.block(block)) for block in others)


def _is_free(block: nn.Module) -> bool:
    """An object patch leaves the class's own forward behind on the instance."""
    own = vars(block).get("forward")
    return own is None or isinstance(own, OurForward) or own == types.MethodType(type(block).forward, block)
