"""Some layers of a live network as they are now, and all that holds only for as long as they stay so."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn

from ..core.errors import NotCovered
from ..core.lru import keep_recent
from ..core.reasons import Reason
from ..graph.part import layer_at
from ..weights.lease import Lease, Lender
from .guards.watch import Ignores, Watch


class GraphCache:
    """The graphs that were used last. None stands for work that cannot be captured."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[Hashable, tuple[Any, object]] = {}

    def __bool__(self) -> bool:
        return any(graph for graph, _ in self._entries.values())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, image: object, make: Callable[[], Any]) -> Any:
        if key in self._entries:
            return keep_recent(self._entries, key, (self._entries[key][0], image), self._limit)[0]
        if len(self._entries) >= self._limit:
            oldest = next(iter(self._entries))
            if self._entries[oldest][1] is image:  # An image with more shapes than this would capture at every call.
                return None
            del self._entries[oldest]
        self._entries[key] = make(), image
        return self._entries[key][0]

    def drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()


class Binding:
    """Layers that are bound to an engine, until it `is_stale`. Between calls it holds no weight."""

    def __init__(
        self,
        root: nn.Module,
        layers: Mapping[str, nn.Module],
        lender: Lender,
        patch: Reason | None,
        max_graphs: int,
        ignores: Ignores | None = None,
    ) -> None:
        self.root, self._lender, self._layers = root, lender, list(layers.values())
        self.obstacle = patch
        """Why these layers cannot run on plans."""
        self.kinds: dict[nn.Module, str] = {}
        self.graphs = GraphCache(max_graphs)
        self.checks: dict[Hashable, Any] = {}
        """What the first run of each form has shown."""
        self.refusals: dict[Hashable, Reason] = {}
        self.blocks: dict[Hashable, Any] = {}
        """For a whole traced network: what the blocks ran on in its latest calls."""
        self._leases: dict[tuple[str, ...], Lease] = {}
        try:
            if not patch:
                self.lease()
        except NotCovered as error:
            self.obstacle = error.reason
        self.watch = Watch(self._layers, lender, ignores)  # After the lease, which may lay the weights out anew.

    def is_stale(self, thorough: bool) -> bool:
        return self.watch.changed(thorough)

    def lease(self, paths: tuple[str, ...] = ("",)) -> Lease:
        """Return the lease for those of the layers that lie under `paths`."""
        if paths not in self._leases:
            roots = (layer_at(self.root, path) for path in paths)
            wanted = None if "" in paths else {x for root in roots if root is not None for x in root.modules()}
            self._leases[paths] = self._lender.lease([x for x in self._layers if wanted is None or x in wanted])
        return self._leases[paths]
