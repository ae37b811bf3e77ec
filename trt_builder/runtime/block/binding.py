"""The binding of a traced block. Its parts run on a replica, and its patched layers are call-outs."""

import functools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.reasons import Code, Reason
from ...core.records import to_json
from ...cuda.torch_api import has_global_hooks
from ...graph.block import BlockGraph
from ...graph.call_outs import LAYER, METHOD
from ...graph.signature import Signature, member_of
from ...models.family import Family
from ...models.layers import lies_under
from ...models.replica import Storage, StoredLinear, replica_of
from ...models.settings import Settings, agree, is_setting, key_of, settings_of
from ...store.manifest import Trace
from ...weights.lease import Lease, Lender, Weights
from ..binding import Binding
from ..engine import Engine
from ..guards.patches import patch_of_class, replaced_on
from .patches import find_call_outs, unknown_layers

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
        replaced: Mapping[str, Reason],
        read: frozenset[str],
    ) -> None:
        """`replaced` has the paths of the layers that call another pack's function. Of the settings, `read` count."""
        self.reasons, self.read = find_call_outs(block, host, replaced), read
        """By the target of each call-out for other code."""
        self.called_out = tuple(x.partition(" ")[2] for x in self.reasons if x.startswith(LAYER))
        """The paths of the layers that plans know nothing of."""
        self.patches = tuple(target for target in self.reasons if not target.startswith(LAYER))
        layers = {path: layer for path, layer in block.named_modules() if not lies_under(path, self.called_out)}
        self._is_patched, paths = host.is_patched, {layer: path for path, layer in layers.items()}
        self._of_other_packs = [layer for layer in layers.values() if type(layer).__module__ in host.layer_packages]

        def is_unread(layer: nn.Module, name: str) -> bool:
            of_its_class = callable(getattr(type(layer), name, None)) or name in family.constants_of(layer)
            return is_setting(layer, name) and not of_its_class and key_of(paths[layer], name) not in read

        super().__init__(block, layers, lender, _whole_patch(block, host, self.patches), max_graphs, is_unread)
        if self.obstacle:
            return
        storage = Storage.of(block, dtype, host.rounds_inputs, lender.dtype_of, self.called_out)
        drop = lender.bookkeeping | lender.patch_lists
        self.replica = replica_of(block, storage, dtype, precision, drop, self.called_out)
        self.kind = family.kind(self.replica, without=self.called_out)
        self._settings = self.settings_now()
        self.precisions = {layer.precision for layer in self.replica.modules() if isinstance(layer, StoredLinear)}
        self._traces: tuple[Hashable, list[tuple[Trace, Signature]]] = None, []
        self._preferring: dict[str, list[tuple[str, Any]]] = {}
        tables: dict[str, dict[str, Any]] = {path: self.replica.get_submodule(path)._parameters for path in layers}
        self._slots = {
            path: (layers[path], table, {name: weight for name, weight in table.items() if weight is not None})
            for path, table in tables.items()
        }
        self._filled = [self._slots[path] for path in sorted(self._slots) if self._slots[path][2]]
        self._places = [(layer, name) for layer, _, empties in self._filled for name in sorted(empties)]
        self.weight_bytes = sum(each.nbytes for _, _, empties in self._filled for each in empties.values())
        self._for_parts: dict[tuple[str, ...], tuple[Lease, Slots]] = {}

    def is_stale(self, thorough: bool) -> bool:
        return super().is_stale(thorough) or any(map(self._is_patched, self._of_other_packs))

    def settings_now(self) -> Settings:
        """Return the block's settings, without the functions that are call-outs."""
        return {key: x for key, x in settings_of(self.root).items() if f"{METHOD} {key}" not in self.patches}

    def traces_in(self, engine: Engine, key: Hashable) -> list[tuple[Trace, Signature]]:
        """Return an engine's traces for this kind of block that have read no other settings than it has."""
        if self._traces[0] != key:
            own = (each for each in engine.traces if each[0].example.kind == self.kind)
            self._traces = key, [each for each in own if agree(each[0].example.settings, self._settings)]
        return self._traces[1]

    def preferring(self, graph: BlockGraph) -> list[tuple[str, Any]]:
        """Return the layers that a graph hands to its attentions as their preference, with their paths."""
        if graph.id not in self._preferring:
            paths = dict.fromkeys(call.preferred for call in graph.calls if call.preferred)
            self._preferring[graph.id] = [(path, member_of(self.root, path)) for path in paths]
        return self._preferring[graph.id]

    def installer(self, weights: Weights | None = None) -> Callable[[], AbstractContextManager[None]]:
        """Do as `Lease.installer` does, for the replica. By default the weights are those of its own lease."""
        return functools.partial(_loaded, self._filled, weights or self.lease().weights())

    def listed(self, weights: Weights) -> list[Tensor]:
        """Return the replica's weights in an order that is the same for all blocks of its kind."""
        return [weights[layer][name] for layer, name in self._places]

    def by_layer(self, listed: Sequence[Tensor]) -> Weights:
        """Undo `listed`."""
        weights: Weights = {}
        for (layer, name), weight in zip(self._places, listed, strict=True):
            weights.setdefault(layer, {})[name] = weight
        return weights

    @contextmanager
    def holding(self, weights: tuple[str, ...]) -> Iterator[int]:
        """Meanwhile, the replica has the layers of these weights. Gives the bytes that were streamed."""
        if not weights:
            yield 0
            return
        if weights not in self._for_parts:
            slots = [self._slots[path] for path in dict.fromkeys(name.rpartition(".")[0] for name in weights)]
            self._for_parts[weights] = self._lender.lease([layer for layer, _, _ in slots]), slots
        lease, slots = self._for_parts[weights]
        with lease.held(), _loaded(slots, lease.weights()):
            yield lease.streamed


def storage_of(blocks: dict[str, nn.Module], dtype: str, host: Host, lender: Lender) -> list[dict[str, Any]]:
    """Return each way in which blocks are stored, with the paths of those blocks."""
    entries: dict[str, dict[str, Any]] = {}
    for path, block in blocks.items():
        storage = to_json(Storage.of(block, dtype, host.rounds_inputs, lender.dtype_of, [*unknown_layers(block, host)]))
        entries.setdefault(storage, json.loads(storage) | {"blocks": []})["blocks"].append(path)
    return list(entries.values())


def _whole_patch(block: nn.Module, host: Host, patches: tuple[str, ...]) -> Reason | None:
    """Return what keeps a whole block in PyTorch. Hooks on the block itself run around its forward, as ever."""
    if has_global_hooks():
        return Code.GLOBAL_HOOK()
    own = (
        x
        for key, x in replaced_on(block, host.package, type(block).__name__).items()
        if f"{METHOD} {key}" not in patches
    )
    return patch_of_class(type(block), host.package) or next(own, None)


@contextmanager
def _loaded(slots: Slots, weights: Weights) -> Iterator[None]:
    try:
        for layer, table, empties in slots:
            for name, empty in empties.items():
                weight = weights[layer][name]
                if weight.dtype != empty.dtype or weight.numel() != empty.numel():
                    raise NotCovered(Code.OTHER_WEIGHT(name))
                table[name] = weight if weight.shape == empty.shape else weight.view(empty.shape)
        yield
    finally:
        for _, table, empties in slots:
            table.update(empties)
