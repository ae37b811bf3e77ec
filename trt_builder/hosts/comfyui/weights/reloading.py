"""Under dynamic VRAM, ComfyUI walks over all layers at each use of a model. That can take longer than the use."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ....core.overrides import replaced
from ....runtime.accelerator import Accelerator
from ....runtime.guards.watch import Watch
from ....runtime.network import BoundNetwork
from ....weights.lease import Lender
from ..private_api import SHORT_LOADS, missing
from .clones import first_patcher

_NETWORK, _ATTACHMENT = "diffusion_model", "trt_builder_loads"


class _Load:
    """What the host's own load has left of a model's network, or of any other model as a whole."""

    def __init__(self, patcher: Any, lender: Lender, state: Hashable) -> None:
        self.kept = getattr(patcher.model, _NETWORK, patcher.model)
        self._prefix = "" if self.kept is patcher.model else f"{_NETWORK}."
        self._state, self._watch = state, Watch(list(self.kept.modules()), lender)
        self._backups = list(patcher.backup.values())  # So that no others get their ids.

    def holds(self, patcher: Any, network: BoundNetwork, frozen: Hashable) -> bool:
        if self._state != _state_of(patcher):
            return False
        return (network.module is self.kept and network.is_as_bound(frozen)) or not self._watch.changed()

    def repeat(self, patcher: Any, load: Callable[[], None]) -> None:
        """Repeat the host's load without the walk. The network's buffers stay on the card: SD 3's has 180 MB."""
        loaded, root, buffers = patcher.model.model_loaded_weight_memory, logging.getLogger(), patcher.backup_buffers
        others = {key: buffers.pop(key) for key in list(buffers) if not key.startswith(self._prefix)}
        root.addFilter(_is_true)
        try:
            with (
                replaced(patcher, backup={}, backup_buffers=others, _load_list=lambda *args, **kwargs: []),
                replaced(self.kept, named_modules=lambda *args, **kwargs: []),
            ):
                load()
        finally:
            root.removeFilter(_is_true)
            buffers.update(others)
            patcher.model.model_loaded_weight_memory = loaded


_loads: "weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[BoundNetwork, _Load]]" = weakref.WeakKeyDictionary()
"""By a model's first patcher, and by network."""


def shortened_load(patcher: Any, network: BoundNetwork, frozen: Hashable = None) -> AbstractContextManager[None]:
    """Meanwhile, a load that would end as the last one did skips the walk. `frozen` is as in `UNetCall`."""

    def load(*args: Any, **kwargs: Any) -> None:
        _load(patcher, network, frozen, functools.partial(whole, *args, **kwargs))

    whole = patcher.load
    return replaced(patcher, load=load) if _may_skip(patcher) else nullcontext()


def shorten_loads(patcher: Any, accelerator: Accelerator) -> None:
    """Do as `shortened_load` does, for good: nodes load a stage before any call of it reaches us."""
    if _may_skip(patcher):
        if patcher.get_attachment(_ATTACHMENT) is None:
            patcher.__class__ = _with_short_loads(patcher.__class__)
        patcher.set_attachments(_ATTACHMENT, accelerator)


@functools.cache
def _with_short_loads(base: Any) -> type:
    def load(patcher: Any, *args: Any, **kwargs: Any) -> None:
        whole, ours = functools.partial(base.load, patcher, *args, **kwargs), patcher.get_attachment(_ATTACHMENT)
        if ours:
            _load(patcher, ours.network, None, whole)
        else:
            whole()

    return type(base.__name__, (base,), {"load": load})


def _may_skip(patcher: Any) -> bool:
    return patcher.is_dynamic() and not missing(SHORT_LOADS)


def _load(patcher: Any, network: BoundNetwork, frozen: Hashable, whole: Callable[[], None]) -> None:
    loads = _loads.setdefault(first_patcher(patcher), weakref.WeakKeyDictionary())
    if (last := loads.pop(network, None)) and last.holds(patcher, network, frozen):
        last.repeat(patcher, whole)
        loads[network] = last
        return
    whole()
    if patcher.backup and (state := _state_of(patcher)):
        loads[network] = _Load(patcher, network.lender, state)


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
