"""Under dynamic VRAM, ComfyUI walks over all layers as each image starts. That takes several steps' time."""

import logging
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ...runtime.guards.watch import Watch
from ...runtime.network import BoundNetwork
from .dynamic_weights import is_dynamic
from .wrappers import replaced

_NETWORK = "diffusion_model"


class _Load:
    """What the host's own load has left."""

    def __init__(self, patcher: Any, network: BoundNetwork, state: Hashable) -> None:
        layers = dict(network.module.named_modules(prefix=_NETWORK))
        self.state, self.watch = state, Watch(list(layers.values()), network.lender)
        self._backups = list(patcher.backup.values())  # So that no others get their ids.
        self._with_buffers = [(path, layer) for path, layer in layers.items() if layer._buffers]

    def repeat(self, patcher: Any, *args: Any, **kwargs: Any) -> None:
        """The host's own load, without the walk."""
        loaded, root = patcher.model.model_loaded_weight_memory, logging.getLogger()
        root.addFilter(_is_true)
        try:
            with (
                replaced(patcher, backup={}, _load_list=lambda *args, **kwargs: []),
                replaced(patcher.model.diffusion_model, named_modules=lambda *args, **kwargs: self._with_buffers),
            ):
                type(patcher).load(patcher, *args, **kwargs)
        finally:
            root.removeFilter(_is_true)
            patcher.model.model_loaded_weight_memory = loaded


_loads: "weakref.WeakKeyDictionary[BoundNetwork, _Load]" = weakref.WeakKeyDictionary()


@contextmanager
def shortened_load(patcher: Any, network: BoundNetwork, alone: Hashable) -> Iterator[None]:
    """Meanwhile, a load that would end as the last one did skips the walk. `alone` is as in `Call`."""
    last = _loads.pop(network, None)
    if last and last.state == _state_of(patcher) and (network.is_as_bound(alone) or not last.watch.changed()):
        with replaced(patcher, load=lambda *args, **kwargs: last.repeat(patcher, *args, **kwargs)):
            yield
        _loads[network] = last
        return
    yield
    if is_dynamic(patcher) and patcher.backup and (state := _state_of(patcher)):
        _loads[network] = _Load(patcher, network, state)


def _state_of(patcher: Any) -> Hashable:
    """Equal for as long as a model stays as its last load left it. Any load or unload makes new backups."""
    from comfy.patcher_extension import CallbacksMP

    patched = any(key.startswith(_NETWORK) for key in (*patcher.object_patches, *patcher.object_patches_backup))
    if patched or any(patcher.injections.values()) or patcher.get_all_callbacks(CallbacksMP.ON_LOAD):
        return None  # Other packs' code takes part in the load, so none is like the last.
    return patcher.patches_uuid, tuple(map(id, patcher.backup.values()))


def _is_true(record: logging.LogRecord) -> bool:
    """Drops the host's count of patches, which would be 0."""
    return "patches attached" not in str(record.msg)
