"""Copies of the objects that hold a workflow's other networks, such as a CLIP, in which those run on engines."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ....core.errors import UnsupportedModel
from ....cuda.downloads import filled_in_the_background
from ....runtime.selection import Preferences
from ..panel.status import Status
from ..weights.memory import releasing_clone
from ..weights.reloading import shorten_loads
from .pixels import with_pixels_on_the_card
from .stage import Stage

SOURCE = "trt_builder_source"
"""The attribute of a copy that has its original."""
# By the class of a holder, or of a bare patcher's network: its role, the method that runs it, and the dtype of that.
_ROLES = {
    "CLIP": ("text encoder", "encode_token_weights", torch.float32),
    "ClipVisionModel": ("image encoder", "forward", torch.float32),
    "AudioEncoderModel": ("audio encoder", "forward", torch.float32),
    "ImageModelDescriptor": ("upscaler", "forward", torch.float32),
    "HunyuanVideo15SRModel": ("latent upscaler", "forward", torch.float32),
    "LatentUpsampler": ("latent upscaler", "forward", None),
}


def holder_with_engines(holder: Any, preferences: Preferences, status: Status) -> Any:
    """Return a copy of a holder, or of a patcher that is handed around bare. Raises if it gets no engine."""
    holder = getattr(holder, SOURCE, holder)
    is_bare = not hasattr(holder, "patcher")
    kinds = type(getattr(holder, "model", None) if is_bare else holder).__mro__
    if not (known := next((_ROLES[x.__name__] for x in kinds if x.__name__ in _ROLES), None)) and not is_vae(holder):
        raise UnsupportedModel(
            f"This {type(holder).__name__} gets no engine here. A ControlNet or a model patch gets one from the "
            "loader of its model."
        )
    patcher = releasing_clone(holder if is_bare else holder.patcher)
    network = patcher.model
    if known:
        role, method, dtype = known
        stages = {method: Stage(patcher, network, role, dtype or patcher.model_dtype(), preferences)}
    else:
        stages = _halves(patcher, holder.vae_dtype, preferences)
    shorten_loads(patcher, next(iter(stages.values())).accelerator)
    ours, view = patcher if is_bare else copy.copy(holder), _View.of(network, stages, status)
    places = [key for key, x in vars(holder).items() if isinstance(x, nn.Module) and vars(x) is vars(network)]
    vars(ours).update(dict.fromkeys(places, view) | {SOURCE: holder} | ({} if is_bare else {"patcher": patcher}))
    if not known:
        ours.__class__ = with_pixels_on_the_card(holder.__class__)
    if is_bare:  # The host keeps count of a loaded model only while the object that it has loaded lives.
        vars(holder).setdefault("trt_builder_views", []).append(view)
    return ours


def is_vae(holder: Any) -> bool:
    return hasattr(holder, "first_stage_model")


def stages_of(holder: Any) -> dict[str, Stage]:
    """Return the stages of a copy, or of the host's clone of one, by the methods that run them."""
    return next((x._trt_builder[1] for x in getattr(holder, "__dict__", {}).values() if isinstance(x, _View)), {})


def _halves(patcher: Any, dtype: torch.dtype, preferences: Preferences) -> dict[str, Stage]:
    """Return a VAE's stages. One that has no `decoder` and `encoder`, as some for audio, is a single stage."""
    stages, model, failures = dict[str, Stage](), patcher.model, []
    stage_for = functools.cache(lambda module, role: Stage(patcher, module, role, dtype, preferences))
    for verb in ("decode", "encode"):
        half = getattr(model, f"{verb}r", None)
        try:
            stage = stage_for(half, f"{verb}r") if isinstance(half, nn.Module) else stage_for(model, "VAE")
        except UnsupportedModel as error:
            failures.append(str(error))
        else:
            stages |= {name: stage for name in (verb, f"{verb}_tiled") if hasattr(model, name)}
    if not stages:
        raise UnsupportedModel(next(iter(failures), f"This {type(model).__name__} neither decodes nor encodes."))
    return stages


class _View:
    """A network under another class, whose methods run on engines. Both have one state, so the host may use either."""

    __slots__ = ()
    _trt_builder: tuple[nn.Module, dict[str, Stage], Status]

    @staticmethod
    def of(network: Any, stages: dict[str, Stage], status: Status) -> Any:
        view: Any = object.__new__(_class_of_views(network.__class__, *stages))
        object.__setattr__(view, "__dict__", vars(network))
        object.__setattr__(view, "_trt_builder", (network, stages, status))
        return view

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Have a copy be a plain network. A node that makes one means to change it."""
        return self._trt_builder[0].__reduce_ex__(protocol)


@functools.cache
def _class_of_views(base: type, *methods: str) -> type:
    def method(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def run(view: _View, *args: Any, **kwargs: Any) -> Any:
            network, stages, status = view._trt_builder
            own = filled_in_the_background(getattr(network, name))
            return status.render(stages[name].accelerator, functools.partial(stages[name].run, own, *args, **kwargs))

        return run

    return type(base.__name__, (_View, base), {"__slots__": ("_trt_builder",), **{x: method(x) for x in methods}})
