"""Knowing where a pipeline's image begins and ends, which lets Python run ahead of the card."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ...core.errors import NotFinite
from ...cuda.torch_api import tree_leaves
from ...runtime.guards.code import OURS
from ...runtime.guards.patches import foreign_origin
from ..code import code_of, foreign_origins
from ..vaes import HALVES
from .denoisers import Denoiser
from .describe import DENOISERS
from .hooks import has_hooks
from .host import turn_on
from .interceptor import ForwardInterceptor
from .text_encoders import TextEncoder

_PLAIN_CLASS = "_trt_builder_plain_class"
_OWN_CODE = "diffusers", "accelerate", "huggingface_hub", "transformers", *OURS


def controlnets_of(pipeline: Any) -> list[Any]:
    controlnet = getattr(pipeline, "controlnet", None)
    return [] if controlnet is None else list(getattr(controlnet, "nets", [controlnet]))


def halves_of(pipeline: Any) -> list[Any]:
    return [half for name in HALVES if (half := getattr(getattr(pipeline, "vae", None), name, None)) is not None]


def clips_of(pipeline: Any) -> list[Any]:
    found = (getattr(pipeline, name, None) for name in ("text_encoder", "text_encoder_2"))
    return list(dict.fromkeys(each for each in found if type(each).__module__.startswith("transformers.models.clip.")))


def text_encoders_of(pipeline: Any) -> list[TextEncoder]:
    return list(filter(None, map(TextEncoder.of, clips_of(pipeline))))


def interceptors_in(networks: list[Any]) -> list[ForwardInterceptor]:
    return list(dict.fromkeys(filter(None, map(ForwardInterceptor.of, networks))))


def interceptors_of(pipeline_or_unet: Any) -> list[ForwardInterceptor]:
    denoisers = [pipeline_or_unet, *(getattr(pipeline_or_unet, name, None) for name in DENOISERS)]
    return interceptors_in([*denoisers, *controlnets_of(pipeline_or_unet), *halves_of(pipeline_or_unet)])


def watch(pipeline: Any) -> None:
    """Give a pipeline a subclass of the same name, since Python looks `__call__` up on the class alone."""
    if _PLAIN_CLASS not in vars(type(pipeline)):
        pipeline.__class__ = _watched(pipeline.__class__)


def stop_watching(pipeline: Any) -> None:
    if plain := vars(type(pipeline)).get(_PLAIN_CLASS):
        pipeline.__class__ = plain


@functools.cache
def _watched(plain: type) -> type:
    @functools.wraps(plain.__call__)
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        work, arguments = functools.partial(plain.__call__, pipeline, *args, **kwargs), tree_leaves((args, kwargs))
        if not (interceptors := interceptors_of(pipeline)):
            return work()
        device = interceptors[0].device
        with turn_on(device), ExitStack() as stack:
            for encoder in text_encoders_of(pipeline):
                stack.enter_context(encoder.image())
            if any(map(callable, arguments)) or _has_foreign_code(pipeline, interceptors):
                return _image(interceptors, device, work, frozen=None)
            rewind = _saved_randomness(arguments, device)
            try:
                return _image(interceptors, device, work, frozen=object())
            except NotFinite:  # The engine is set aside by now, and no callback has seen the first try.
                rewind()
                return _image(interceptors, device, work, frozen=None)

    members = {"__call__": call, "__module__": plain.__module__, _PLAIN_CLASS: plain}
    search = getattr(plain, "_execution_device", None)
    if isinstance(search, property) and not foreign_origin(search.fget, "diffusers"):
        members["_execution_device"] = property(functools.partial(_execution_device, search))
    return type(plain.__name__, (plain,), members)


def _has_foreign_code(pipeline: Any, interceptors: list[ForwardInterceptor]) -> bool:
    """Tell whether other code than diffusers' may run between two steps, and so change weights in place."""
    networks = [each.network for each in interceptors if isinstance(each, Denoiser)]
    owners = [pipeline, *filter(None, [getattr(pipeline, "scheduler", None)]), *networks]
    code = [each for owner in owners for each in code_of(owner)]
    code += [hook for x in networks for hooks in (x._forward_pre_hooks, x._forward_hooks) for hook in hooks.values()]
    return bool(foreign_origins(code, _OWN_CODE))


def _execution_device(search: property, pipeline: Any) -> torch.device:
    """Return a pipeline's device without diffusers' slow search of each layer, where no layer has a hook."""
    networks = (each for each in pipeline.components.values() if isinstance(each, torch.nn.Module))
    return search.__get__(pipeline) if any(map(has_hooks, networks)) else pipeline.device


def _image(
    interceptors: list[ForwardInterceptor], device: torch.device, work: Callable[[], Any], frozen: object
) -> Any:
    with ExitStack() as stack:
        for interceptor in interceptors:
            stack.callback(vars(interceptor).update, in_pipeline=interceptor.in_pipeline, frozen=interceptor.frozen)
            interceptor.in_pipeline, interceptor.frozen = True, frozen
            if isinstance(interceptor, Denoiser):
                interceptor.follow(device)
            interceptor.next_image()
            if frozen and isinstance(interceptor, Denoiser):
                stack.enter_context(interceptor.accelerator.image())
        return work()


def _saved_randomness(arguments: list[Any], device: torch.device) -> Callable[[], None]:
    generators = [each for each in arguments if isinstance(each, torch.Generator)] + [torch.default_generator]
    generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [(generator, generator.get_state()) for generator in generators]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)

    return rewind
