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
from ..core.reasons import Reason
from ..cuda.graphs import LOCK, give_back_memory
from ..models import FAMILIES
from ..models.layers import own_forward
from ..store import Manifest, Store
from ..weights.lease import Lender
from .binding import Binding
from .block.binding import TracedBinding
from .block.prompt_work import PromptWork
from .block.replays import Replays
from .call import Call
from .executor import Executor
from .guards.patches import find_patch, patch_of_class
from .guards.streams import keeps_to_the_stream
from .interception import OurForward, with_methods
from .loaded import LoadedEngines

MAX_BLOCK_GRAPHS, MAX_NETWORK_GRAPHS = 16, 6
WHOLE = "whole"
"""The key of a whole network's binding. That of a block starts with the block."""


class BoundNetwork:
    """A live network. Accelerators with other engines and policies may share it."""

    def __init__(
        self, module: nn.Module, architecture: Architecture, host: Host, device: torch.device, lender: Lender
    ) -> None:
        self.module, self.host, self.device, self.lender = module, host, device, lender
        self.family, self.dtype = FAMILIES[architecture.family], architecture.dtype
        self.executor, self.engines, self.replays = Executor(host, device), LoadedEngines(device), Replays(device)
        self.refusals: dict[Hashable, Reason] = {}
        """Why an engine is not to be used with some weights and functions, by `EngineInUse.refusal_key`."""
        self.lasting_checks: dict[Hashable, Any] = {}
        """Those that outlive a reload: of each kind of block, and of weights that are known by their values."""
        self.unsuited: dict[Hashable, None] = {}
        """Traces that expect other results of a block's patches than those gave last, each with the call's sizes."""
        self.images, self.open_images, self.prompt_work = 0, 0, PromptWork()
        self.ran_on_plans = False
        """Whether every block of its last call did."""
        # A step cache may swap the list that holds these, and still call them.
        self.first_blocks = list(self.family.find_blocks(module).values()) if self.family.traced else []
        self._forwards: dict[nn.Module, dict[str, OurForward]] = {}
        self._enter: Callable[..., Any] | None = None
        self._frozen: Hashable = None
        self.next_image()

    def next_image(self) -> None:
        self.images += 1
        self.executor.next_image()
        vars(self).pop("blocks", None)
        for key, binding in list(self.executor.bindings.items()):
            if isinstance(binding, TracedBinding) and binding.called_out:  # Nothing watches whether they still are.
                del self.executor.bindings[key]

    @functools.cached_property
    def blocks(self) -> dict[nn.Module, dict[str, OurForward]]:
        """The blocks, each with our methods for it by name, as of the image's first call."""
        found = [*self.first_blocks, *self.family.find_blocks(self.module).values()]
        self._forwards = {block: self._forwards.get(block) or self._methods_for(block) for block in found}
        for key in [key for key in self.executor.bindings if key != WHOLE and key[0] not in self._forwards]:  # type: ignore[index]
            del self.executor.bindings[key]
        return self._forwards

    @contextmanager
    def intercepted(self, enter: Callable[..., Any] | None) -> Iterator[int]:
        """Meanwhile, blocks call `enter(block, ...)`, or with None their own forward. Gives how many have another."""
        free = [x for x in self.blocks if _is_free(x, "forward")] if enter or self._enter else []
        methods = {(x, name): ours for x in free for name, ours in self.blocks[x].items() if _is_free(x, name)}
        outer, self._enter = self._enter, enter
        try:
            with with_methods(methods if enter else dict.fromkeys(methods)):
                yield len(self._forwards) - len(free)
        finally:
            self._enter = outer

    def bind_whole(self, frozen: Hashable = None) -> Binding | Reason:
        # The host itself changes a network in mid-image only by moving weights. Other code may do anything.
        before = self.executor.bindings.get(WHOLE)
        self.executor.code.look()
        thorough = frozen is None or frozen != self._frozen or bool(before and before.obstacle)
        self._frozen, binding = frozen, self.executor.bind(WHOLE, self._whole_binding, thorough)
        if before and before is not self.executor.bindings.get(WHOLE):
            self.refusals.clear()
        return binding

    @property
    def holds_whole_graph(self) -> bool:
        return WHOLE in self.executor.bindings and bool(self.executor.bindings[WHOLE].graphs)

    def is_as_bound(self, frozen: Hashable) -> bool:
        """Tell whether the whole network is as it was at its last call. If so, the next look may be short."""
        binding = self.executor.bindings.get(WHOLE)
        unchanged = binding is not None and not binding.watch.changed()
        self._frozen = frozen if unchanged else None
        return unchanged

    def bind_traced(self, block: nn.Module, precision: str, read: frozenset[str]) -> TracedBinding | Reason:
        """Return a traced block's binding. Of its settings, only those in `read` are watched."""
        replaced, bindings = self.executor.code.look().replaced.get(type(block), {}), self.executor.bindings
        if getattr(bindings.get(key := (block, precision, *replaced)), "read", read) != read:
            del bindings[key]
        facts = self.family, self.host, self.lender, self.dtype, precision, MAX_BLOCK_GRAPHS, replaced, read
        return replaced.get("") or self.executor.bind(key, functools.partial(TracedBinding, block, *facts))  # type: ignore[return-value]

    def release(self, plans_too: bool = True) -> None:
        """Free the CUDA graphs, and leave the network as it was found. The next call sets all up again."""
        with LOCK:
            in_use = bool(self.executor.bindings)
            for table in (self.executor.bindings, self.executor.shared_graphs, self.executor.copies, self.refusals):
                table.clear()
            self.lender.end_call(graphs_remain=False)
            self.lender.restore()
            if plans_too:
                self.engines.clear()
            if in_use:
                give_back_memory(self.device)

    def drop_graphs(self) -> None:
        """Free the CUDA graphs and stay bound. The next call is then like a first one of its shapes."""
        with LOCK:
            self.replays.forget_shapes()
            if self.executor.holds_memory:
                self.lender.end_call(graphs_remain=False)
                self.executor.drop_graphs()

    def drop_passing_graphs(self) -> None:
        """Free the shared graphs if the last image's shapes were new. The next one may well have others again."""
        with LOCK:
            if self.replays.last_new_shapes == self.images and self.executor.shared_graphs:
                self.executor.shared_graphs.clear()
                self.lender.end_call(self.executor.holds_memory)
                give_back_memory(self.device)

    def _whole_binding(self) -> Binding:
        layers, package = dict(self.module.named_modules()), self.host.package
        # What is set on the network itself wraps the call from outside, and runs as ever.
        inner = {path: layer for path, layer in layers.items() if path}
        patch = patch_of_class(type(self.module), package) or find_patch(inner, package) or self._unfit(layers)
        return Binding(self.module, layers, self.lender, patch, MAX_NETWORK_GRAPHS)

    def _unfit(self, layers: dict[str, nn.Module]) -> Reason | None:
        """Return why this kind of network's parts cannot run these layers."""
        return None

    def _methods_for(self, block: nn.Module) -> dict[str, OurForward]:
        names = self.family.entries(block)
        forward = self._without_entries if names else self._forward
        return {name or "forward": OurForward.on(block, forward, method=name) for name in ("", *names)}

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Take a block's call. A patch may have kept this method, and may call it at any time."""
        return (self._enter or own_forward)(block, *args, **kwargs)

    def _without_entries(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Take the call of a block that has several methods of ours. Within it, they call each other as ever."""
        ours = (name for name, value in vars(block).items() if isinstance(value, OurForward))
        with with_methods({(block, name): None for name in ours}):
            return self._forward(block, *args, **kwargs)


class EngineInUse:
    """One engine, for one call of a network."""

    def __init__(self, network: BoundNetwork, manifest: Manifest, store: Store, call: Call) -> None:
        self.network, self.manifest, self.engine = network, manifest, network.engines.get(manifest, store)
        self.precision, self.weights, self.attention = PRECISIONS[manifest.spec.precision], call.weights, call.attention
        self.allows_graphs, self.prompt = call.allows_graphs, call.prompt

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


def _is_free(block: nn.Module, name: str) -> bool:
    """Tell whether a block has its own method. An object patch leaves that behind on the instance."""
    own = vars(block).get(name)
    return own is None or isinstance(own, OurForward) or own == types.MethodType(getattr(type(block), name), block)
