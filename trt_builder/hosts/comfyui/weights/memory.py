"""Our share of VRAM in ComfyUI's memory management: asking for it, and giving it back."""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ....core.host import Host
from ....core.overrides import replaced
from ....cuda.graphs import LOCK
from ....runtime.accelerator import Accelerator
from ....runtime.factory import bind_network
from ....runtime.loaded import LINGER_SECONDS
from ....runtime.network import BoundNetwork
from ....runtime.selection import EngineSelector
from ....weights.lease import Lender, stored, why_unreadable
from ..adapters.obstacles import KEY
from ..private_api import CUDA_GRAPHS, problem
from .classic import ClassicWeights
from .clones import first_patcher
from .dynamic import DynamicWeights
from .placement import spread_evenly
from .reloading import shortened_load

# Loaded plans, and what is kept between steps. The CUDA graph's own memory takes the place of the host's activations.
ENGINE_BYTES = 640 << 20

_networks: "weakref.WeakValueDictionary[tuple[int, int, str, str], BoundNetwork]" = weakref.WeakValueDictionary()
_lingering: "weakref.WeakKeyDictionary[Any, list[BoundNetwork]]" = weakref.WeakKeyDictionary()
"""Those whose loader has gone, by their model's first patcher."""
_held: "weakref.WeakKeyDictionary[Any, float]" = weakref.WeakKeyDictionary()
"""By model, the working memory that its graphs hold."""


def lender_for(patcher: Any, host: Host, device: torch.device, dtype: str) -> Lender:
    facts = host, device, getattr(torch, dtype)
    return DynamicWeights(*facts, patcher.model) if patcher.is_dynamic() else ClassicWeights(*facts)


def bound_network(patcher: Any, module: nn.Module, selector: EngineSelector) -> BoundNetwork:
    """Return the network that all loaders of a model share, so that a LoRA before one costs no new graph."""
    target = selector.target
    key = id(vars(patcher.model)), id(module), target.architecture.id, selector.preferences.precision
    if (network := _networks.get(key)) is None:
        lender = lender_for(patcher, target.host, target.device, target.architecture.dtype)
        network = _networks[key] = bind_network(module, target, lender)
    return network


def releasing_clone(patcher: Any) -> Any:
    """Return a clone that frees our memory when ComfyUI unloads it, or gives its network to another."""
    from comfy.patcher_extension import CallbacksMP

    clone = patcher.clone()
    clone.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    clone.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, _detached)
    return clone


def _detached(patcher: Any, unloaded: bool, *args: Any, **kwargs: Any) -> None:
    if sys.is_finalizing():  # This comes from __del__. By then, PyTorch aborts at a view of a tensor.
        return
    networks = [network for key, network in list(_networks.items()) if key[0] == id(vars(patcher.model))]
    # ComfyUI also detaches a model just to load it again, as each of our own images starts.
    idle = [network for network in networks if unloaded or not network.open_images]
    if not unloaded and id(patcher) not in getattr(patcher.model, "dynamic_patchers", [id(patcher)]):
        _linger(first_patcher(patcher), idle)
    else:
        for network in idle:  # One that leaves no trace stays bound. A stage is detached before each of its calls.
            if unloaded or network.executor.holds_memory or not network.lender.is_restored:
                network.release(plans_too=unloaded)


def _linger(first: Any, networks: list[BoundNetwork]) -> None:
    """Keep the graphs for a while. A changed workflow drops its patcher just before it makes the next."""
    _lingering[first], alive, images = networks, weakref.ref(first), [network.images for network in networks]
    which = id(networks)

    def expire() -> None:
        with LOCK:
            if (owner := alive()) is not None and id(_lingering.get(owner)) == which:
                for network, before in zip(_lingering.pop(owner), images, strict=True):
                    if network.images == before and not network.open_images:
                        network.release(plans_too=False)

    timer = threading.Timer(LINGER_SECONDS, expire)
    timer.daemon = True
    timer.start()


def give_way(patcher: Any, needed: float) -> None:
    """Free graphs of other models' blocks, and all if `patcher` lacks room. ComfyUI itself can only evict weights."""
    others = (network for key, network in list(_networks.items()) if key[0] != id(vars(patcher.model)))
    holding = [each for each in others if each.family.traced and each.executor.holds_memory and not each.open_images]
    for network in holding:
        network.drop_passing_graphs()
    if holding and patcher.get_free_memory(patcher.load_device) < needed:
        for network in holding:
            network.drop_graphs()


def load_with_room(accelerator: Accelerator, frozen: Hashable, load: Callable[[], Any], patcher: Any) -> Any:
    """Load an image's models. What we hold already, ComfyUI sees as used."""
    from comfy import model_management

    network, engines, model = accelerator.network, accelerator.selector.engines(), patcher.model
    ours, asked = ENGINE_BYTES + max((engine.copy_bytes for engine in engines), default=0), [0.0]
    if not accelerator.holds_memory and not patcher.is_dynamic():
        ours += 3 * max(map(_size, network.first_blocks), default=0)  # Two may travel, and a shared graph holds one.
    extra, theirs = ours * bool(engines and not accelerator.holds_memory), model.memory_required

    def memory_required(*args: Any, **kwargs: Any) -> float:
        asked.append(theirs(*args, **kwargs))
        return asked[-1] + extra

    with (
        replaced(model, memory_required=memory_required),
        spread_evenly(patcher, network.first_blocks),
        shortened_load(patcher, network, frozen),
    ):
        loaded = load()
    if isinstance(network.lender, DynamicWeights):
        held, working = _held.get(model, 0.0) * network.holds_whole_graph, ours + max(asked)
        spare = patcher.get_free_memory(patcher.load_device) - model_management.extra_reserved_memory()
        network.lender.room = spare - max(0, working - held) - sum(other.model_size() for other in loaded[2])
        _held[model] = max(held, working)
    elif isinstance(network.lender, ClassicWeights):
        network.lender.frozen = frozen
    return loaded


@contextmanager
def capturing() -> Iterator[None]:
    """See `Host.capturing`. Any allocation may evict weights, and some attentions ask how much memory is free."""
    from comfy import model_management

    if cause := problem(CUDA_GRAPHS):
        raise RuntimeError(str(cause))
    free = model_management.get_free_memory(torch_free_too=True)

    def get_free_memory(dev: Any = None, torch_free_too: bool = False) -> Any:
        return free if torch_free_too else free[0]

    models = [loaded.model.model for loaded in model_management.current_loaded_models if loaded.model is not None]
    ranges = [vbar for model in models for vbar in getattr(model, "dynamic_vbars", {}).values()]
    try:
        for vbar in ranges:
            vbar.set_watermark_limit(vbar.max_size)
        with replaced(model_management, get_free_memory=get_free_memory):
            yield
    finally:
        for vbar in ranges:
            vbar.set_watermark_limit(0)


def _size(block: nn.Module) -> int:
    readable = (layer for layer in block.modules() if not why_unreadable(layer))
    return sum(weight.nbytes for layer in readable for weight in stored(layer).values())
