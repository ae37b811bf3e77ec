"""The binding of a traced block. Its parts run on a replica, and its patched layers are call-outs."""

import functools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.records import to_json
from ...cuda.torch_api import has_global_hooks
from ...graph.block import LAYER, Program
from ...graph.signature import Signature, member_of
from ...models.family import Family, lies_under
from ...models.replica import Storage, StoredLinear, replica_of
from ...models.settings import agree, settings_of
from ...store.manifest import Trace
from ...weights.lease import Lease, Lender, Weights, why_unreadable
from ..binding import Binding
from ..engine import Engine
from ..guards.patches import GLOBAL_HOOK, patch_of_class, patch_on, replaced_on

Slots = list[tuple[nn.Module, dict[str, Any], dict[str, Tensor]]]
"""Each of the host's layers, with the table of its replica and the weights on the meta device that it holds."""


class TracedBinding(Binding):
    def __init__(
        self,
        block: nn.Module,
        family: Family,
        host: Host,
        lender: Lender,
        dtype: str,
        precision: str,
        max_graphs: int,
        replaced: Mapping[str, str],
    ) -> None:
        """`replaced` has the paths of the layers that call another pack's function, each with the reason."""
        self.reasons = unknown_layers(block, host, lambda path, layer: replaced.get(path) or _patch(layer, host))
        """For each patched layer, as the end of a sentence."""
        self.patched = tuple(self.reasons)
        layers = {path: layer for path, layer in block.named_modules() if not lies_under(path, self.patched)}
        self._is_patched = host.is_patched
        self._of_other_packs = [layer for layer in layers.values() if type(layer).__module__ in host.layer_packages]
        # Hooks on the block itself run around its forward, as ever.
        own = replaced_on(block, host.package)
        patch = patch_of_class(type(block), host.package) or (own and f"{type(block).__name__} {own}")
        super().__init__(block, layers, lender, GLOBAL_HOOK if has_global_hooks() else patch, max_graphs)
        if self.obstacle:
            return
        storage = Storage.of(block, dtype, host.rounds_inputs, lender.dtype_of, self.patched)
        drop = lender.bookkeeping | lender.patch_lists
        self.replica = replica_of(block, storage, dtype, precision, drop, self.patched)
        self.kind = family.kind(self.replica, without=self.patched)
        self.settings = settings_of(block)
        self.precisions = {layer.precision for layer in self.replica.modules() if isinstance(layer, StoredLinear)}
        self._traces: tuple[Hashable, list[tuple[Trace, Signature]]] = None, []
        self._preferring: dict[str, list[tuple[str, Any]]] = {}
        self.targets = [f"{LAYER} {path}" for path in self.patched]
        tables: dict[str, dict[str, Any]] = {path: self.replica.get_submodule(path)._parameters for path in layers}
        self._slots = {
            path: (layers[path], table, {name: weight for name, weight in table.items() if weight is not None})
            for path, table in tables.items()
        }
        self._for_parts: dict[tuple[str, ...], tuple[Lease, Slots]] = {}

    def is_stale(self, thorough: bool) -> bool:
        return super().is_stale(thorough) or any(map(self._is_patched, self._of_other_packs))

    def traces_in(self, engine: Engine, key: Hashable) -> list[tuple[Trace, Signature]]:
        """Return an engine's traces for this kind of block that have read no other settings than it has."""
        if self._traces[0] != key:
            own = (each for each in engine.traces if each[0].example.kind == self.kind)
            self._traces = key, [each for each in own if agree(each[0].example.settings, self.settings)]
        return self._traces[1]

    def preferring(self, program: Program) -> list[tuple[str, Any]]:
        """Return the layers that a program hands to its attentions as their preference, with their paths."""
        if program.id not in self._preferring:
            paths = dict.fromkeys(call.preferred for call in program.calls if call.preferred)
            self._preferring[program.id] = [(path, member_of(self.root, path)) for path in paths]
        return self._preferring[program.id]

    def installer(self) -> Callable[[], AbstractContextManager[None]]:
        """As `Lease.installer`, for the replica."""
        return functools.partial(_loaded, [slot for slot in self._slots.values() if slot[2]], self.lease().weights())

    @contextmanager
    def holding(self, weights: tuple[str, ...]) -> Iterator[bool]:
        """Meanwhile, the replica has the layers of these weights. Gives whether some were streamed."""
        if not weights:
            yield False
            return
        if weights not in self._for_parts:
            slots = [self._slots[path] for path in dict.fromkeys(name.rpartition(".")[0] for name in weights)]
            self._for_parts[weights] = self._lender.lease([layer for layer, _, _ in slots]), slots
        lease, slots = self._for_parts[weights]
        with lease.held(), _loaded(slots, lease.weights()):
            yield lease.streamed


def storage_of(blocks: dict[str, nn.Module], dtype: str, host: Host, lender: Lender) -> list[dict[str, Any]]:
    """Each way in which blocks are stored, with the paths of those blocks."""
    entries: dict[str, dict[str, Any]] = {}
    for path, block in blocks.items():
        storage = to_json(Storage.of(block, dtype, host.rounds_inputs, lender.dtype_of, [*unknown_layers(block, host)]))
        entries.setdefault(storage, json.loads(storage) | {"blocks": []})["blocks"].append(path)
    return list(entries.values())


def unknown_layers(
    block: nn.Module, host: Host, patch: Callable[[str, nn.Module], str | None] = lambda path, layer: None
) -> dict[str, str]:
    """Return the outermost layers that run other code than the host's, or whose weights plans cannot read, and why."""
    found: dict[str, str] = {}
    by_class: Any = functools.cache(lambda kind: patch_of_class(kind, host.packages + host.layer_packages))
    for path, layer in list(block.named_modules())[1:]:
        if not lies_under(path, tuple(found)) and (
            reason := by_class(type(layer)) or patch(path, layer) or why_unreadable(layer)
        ):
            found[path] = reason
    return found


def _patch(layer: nn.Module, host: Host) -> str | None:
    own = patch_on(layer, host.package) or ("merges a LoRA at each use" if host.is_patched(layer) else None)
    return own and f"the layer {own}"


@contextmanager
def _loaded(slots: Slots, weights: Weights) -> Iterator[None]:
    try:
        for layer, table, empties in slots:
            for name, empty in empties.items():
                weight = weights[layer][name]
                if weight.dtype != empty.dtype or weight.numel() != empty.numel():
                    raise NotCovered(f"a {name} has another type or size than the plans read")
                table[name] = weight if weight.shape == empty.shape else weight.view(empty.shape)
        yield
    finally:
        for _, table, empties in slots:
            table.update(empties)
