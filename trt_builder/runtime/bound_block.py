"""One block of a live network, ready to run on plans with whatever weights it has at each call."""

import functools
import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import NotCovered
from ..core.host import Host
from ..models.family import Family
from ..models.transformer.replica import Storage, is_fp8, replica_of, stored_in
from ..weights.prefetcher import WeightPrefetcher, Weights, bindable
from .buffered import Buffers, Graph
from .guards.bytecode import BytecodeScanner
from .guards.patches import find_patch
from .guards.watch import Watch


class BoundBlock:
    """Valid until `watch` sees a change. Between calls it holds no weight."""

    def __init__(self, block: nn.Module, family: Family, host: Host, dtype: str, fp8: bool) -> None:
        self._host = host
        self.watch, self.classes = Watch(block), frozenset(map(type, block.modules()))
        self.checked: dict[Hashable, Any] = {}
        """What the first call of each form has shown."""
        self.graphs: dict[Hashable, Graph | None] = {}
        """By form and by `addresses`. None where a graph gains nothing, or cannot be made."""
        self.addresses: tuple[int, ...] | None = None
        """Of the weights that were last loaded, unless some were made for that call alone."""
        self.is_streamed = False
        holders = [(path, layer) for path, layer in block.named_modules() if layer._parameters or layer._buffers]
        self._patched = [(path, layer) for path, layer in holders if host.patches_at_use(layer)]
        self._plain = [each for each in holders if each not in self._patched]
        self.obstacle = find_patch(block, host.package)
        try:
            self.replica = replica_of(block, Storage.of(block, dtype, host.fp8_inputs), dtype, fp8)
        except NotCovered as error:
            self.obstacle = str(error)
            return
        self.kind, layers = family.kind(self.replica), dict(self.replica.named_modules())
        places = {name: (name.rpartition("."), empty) for name, empty in self.replica.named_parameters()}
        self._slots = {name: (layers[path]._parameters, key, empty) for name, ((path, _, key), empty) in places.items()}
        if any(is_fp8(weight) for path, _ in self._patched for weight in layers[path].parameters(recurse=False)):
            self.obstacle = "the host patches their FP8 weights at each use, as it does a LoRA on offloaded layers"

    def stored(self) -> Weights:
        """Those that are used as they are, wherever they lie."""
        return stored_in(self._plain)

    @contextmanager
    def loaded(self, prefetcher: WeightPrefetcher, like: Any) -> Iterator[nn.Module]:
        """The replica, with the block's weights."""
        weights = self.stored()
        self.is_streamed = bool(prefetcher.absent(weights))
        for path, layer in self._patched:
            assert self._host.fetch is not None
            fetched, settings = self._host.fetch(layer, like)
            weights |= {f"{path}.{name}": weight for name, weight in fetched.items() if weight is not None}
            vars(self.replica.get_submodule(path)).update(settings)
        weights = prefetcher.take(weights)
        laid_out = {name: bindable(weight) for name, weight in weights.items()}
        steady = not self._patched and all(map(operator.is_, laid_out.values(), weights.values()))
        self.addresses = tuple(map(Tensor.data_ptr, weights.values())) if steady else None
        try:
            for name, weight in laid_out.items():
                table, key, empty = self._slots[name]
                if weight.dtype != empty.dtype or weight.numel() != empty.numel():
                    raise NotCovered(f"{name} has another type or size than the plans read")
                table[key] = weight if weight.shape == empty.shape else weight.view(empty.shape)
            yield self.replica
        finally:
            for table, key, empty in self._slots.values():
                table[key] = empty


class BoundBlocks:
    """Those of one network."""

    def __init__(self, family: Family, host: Host, device: torch.device, dtype: str, fp8: bool) -> None:
        self.prefetcher, self.buffers = WeightPrefetcher(device), Buffers()
        self._bind = functools.partial(BoundBlock, family=family, host=host, dtype=dtype, fp8=fp8)
        self._package = host.package
        self._bound: dict[nn.Module, BoundBlock] = {}
        self._code: dict[frozenset[type], BytecodeScanner] = {}

    def as_it_is(self, block: nn.Module) -> BoundBlock:
        """Ask as the block is entered, because a wrapper may patch it for one call alone."""
        if block not in self._bound or self._bound[block].watch.changed():
            self._bound[block] = self._bind(block)
        return self._bound[block]

    def next_streamed(self, blocks: list[nn.Module]) -> dict[nn.Module, BoundBlock | None]:
        """For each block, the next one that was not wholly on the card at its last call."""
        found: dict[nn.Module, BoundBlock | None] = {}
        following = None
        for block in reversed(blocks):
            found[block], bound = following, self._bound.get(block)
            following = bound if bound and bound.is_streamed and not bound.obstacle else following
        return found

    def code(self, classes: frozenset[type]) -> BytecodeScanner:
        if classes not in self._code or self._code[classes].changed():
            self._code[classes] = BytecodeScanner(classes, self._package)
        return self._code[classes]

    def keep_only(self, blocks: list[nn.Module]) -> None:
        self._bound = {block: self._bound[block] for block in blocks if block in self._bound}

    def free_graphs(self) -> None:
        for bound in self._bound.values():
            bound.graphs.clear()
        self.prefetcher.finish()
