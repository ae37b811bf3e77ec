"""Under dynamic VRAM, ComfyUI walks over all layers as each image starts. That can take longer than decoding."""

import logging
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ....core.overrides import replaced
from ....runtime.guards.watch import Watch
from ....runtime.network import BoundNetwork
from ....weights.lease import Lender
from ..private_api import SHORT_LOADS, missing

_NETWORK = "diffusion_model"


class _Load:
    """What the host's own load has left of a model's network, or of a whole VAE."""

    def __init__(self, patcher: Any, lender: Lender, state: Hashable) -> None:
        self.kept = getattr(patcher.model, _NETWORK, patcher.model)
        self._prefix = "" if self.kept is patcher.model else f"{_NETWORK}."
        self._state, self._watch = state, Watch(list(self.kept.modules()), lender)
        self._backups = list(patcher.backup.values())  # So that no others get their ids.

    def holds(self, patcher: Any, network: BoundNetwork, frozen: Hashable) -> bool:
        if self._state != _state_of(patcher):
            return False
        return (network.module is self.kept and network.is_as_bound(frozen)) or not self._watch.changed()

    def repeat(self, patcher: Any, *args: Any, **kwargs: Any) -> None:
        """Repeat the host's load without the walk. The network's buffers stay on the card: SD 3's has 180 MB."""
        loaded, root, buffers = patcher.model.model_loaded_weight_memory, logging.getLogger(), patcher.backup_buffers
        others = {key: buffers.pop(key) for key in list(buffers) if not key.startswith(self._prefix)}
        root.addFilter(_is_true)
        try:
            with (
                replaced(patcher, backup={}, backup_buffers=others, _load_list=lambda *args, **kwargs: []),
                replaced(self.kept, named_modules=lambda *args, **kwargs: []),
            ):
                type(patcher).load(patcher, *args, **kwargs)
        finally:
            root.removeFilter(_is_true)
            buffers.update(others)
            patcher.model.model_loaded_weight_memory = loaded


_loads: "weakref.WeakKeyDictionary[BoundNetwork, _Load]" = weakref.WeakKeyDictionary()


def shortened_load(patcher: Any, network: BoundNetwork, frozen: Hashable = None) -> AbstractContextManager[None]:
    """Meanwhile, a load that would end as the last one did skips the walk. `frozen` is as in `UNetCall`."""

    def load(*args: Any, **kwargs: Any) -> None:
        last = _loads.pop(network, None)
        if last and last.holds(patcher, network, frozen):
            last.repeat(patcher, *args, **kwargs)
            _loads[network] = last
            return
        whole(*args, **kwargs)
        if patcher.backup and (state := _state_of(patcher)):
            _loads[network] = _Load(patcher, network.lender, state)

    whole = patcher.load
    return replaced(patcher, load=load) if patcher.is_dynamic() and not missing(SHORT_LOADS) else nullcontext()


def let_go_of(model: Any, networks: list[BoundNetwork]) -> None:
    """Forget the loads that hold a whole model, as a VAE's do, so that the host can drop it while networks linger."""
    for network in networks:
        if network in _loads and _loads[network].kept is model:
            del _loads[network]


def _state_of(patcher: Any) -> Hashable:
    """Return what stays equal while a model is as its last load left it. Any load or unload makes new backups."""
    from comfy.patcher_extension import CallbacksMP

    patched = any(key.startswith(_NETWORK) for key in (*patcher.object_patches, *patcher.object_patches_backup))
    if patched or any(patcher.injections.values()) or patcher.get_all_callbacks(CallbacksMP.ON_LOAD):
        return None  # Other packs' code takes part in the load, so none is like the last.
    return patcher.patches_uuid, tuple(map(id, patcher.backup.values()))


def _is_true(record: logging.LogRecord) -> bool:
    """Drop the host's count of patches, which would be 0."""
    return "patches attached" not in str(record.msg)
