"""Measuring on the user's card: some steps of the last image's model, without engines and with them."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ....core.errors import EngineError
from ....core.lru import keep_recent
from .node_states import Image

_STEPS, _ROUNDS, _ENOUGH_SECONDS = 4, 3, 2.0
# These hold other models, which ComfyUI must be free to drop.
_NOT_KEPT = "control", "hooks", "gligen", "additional_models"


@dataclass(frozen=True)
class Result:
    pytorch_ms: float
    engine_ms: float
    """Each for one step."""
    error: float
    """The relative error of the latent after those steps."""

    @property
    def speedup(self) -> float:
        return self.pytorch_ms / self.engine_ms


@dataclass
class _Last:
    image: Image | None = None
    models: Callable[[], tuple[Any, Any]] = lambda: (None, None)
    """The sampler's, and the loader's own input where that has other weights."""
    sample: Callable[[Any], Any] = lambda model: None
    steps: int = 0
    is_running: bool = False


RESULTS: dict[Hashable, Result] = {}
"""By `Image.key`."""
_last = _Last()


def last_image() -> Image | None:
    return _last.image


def is_running() -> bool:
    return _last.is_running


def remember_image(image: Image) -> None:
    _last.image = image


def remember_sampling(guider: Any, source: Any, noise: Any, latent: Any, sigmas: Any, shapes: Any) -> None:
    """Remember how to sample the last image again, keeping no model alive. `source` is a weak reference, or None."""
    if _last.is_running:
        return
    conds = {
        side: [{name: value for name, value in cond.items() if name not in _NOT_KEPT} for cond in some]
        for side, some in guider.original_conds.items()
    }
    model, cfg, first = weakref.ref(guider.model_patcher), getattr(guider, "cfg", 1.0), sigmas[: _STEPS + 1]

    def sample(patcher: Any) -> Any:
        from comfy import samplers

        plain = samplers.CFGGuider(patcher)
        plain.original_conds, plain.cfg = conds, cfg if "negative" in conds else 1.0
        given = (_unpacked(each, shapes) for each in (noise, latent))
        return streams_of(plain.sample(*given, samplers.sampler_object("euler"), first, disable_pbar=True, seed=1))

    _last.models, _last.sample, _last.steps = lambda: (model(), source and source()), sample, len(first) - 1


def run() -> Result:
    """Measure on ComfyUI's own thread, between two prompts."""
    import torch

    from ....models.accuracy import relative_error
    from ..adapters.obstacles import KEY

    image, (ours, source) = _last.image, _last.models()
    if image is None or ours is None or _last.steps < 1:
        raise EngineError("There is no model to measure. Run a workflow with a TensorRT UNet Loader first.")
    if not image.report.engines:
        raise EngineError("The last image ran in PyTorch. Measure once an image has run on the engine.")
    stock = (source or ours).clone()
    for kind in list(stock.wrappers):
        stock.remove_wrappers_with_key(kind, KEY)
    _last.is_running = True
    try:
        with torch.inference_mode():
            (theirs_ms, expected), (ours_ms, actual) = map(_step_ms, (stock, ours))
    finally:
        _last.is_running = False
    if not (report := ours.get_attachment(KEY).report).engines:
        raise EngineError(f"The engine did not run. {next(iter(report.pytorch), '')}")
    return keep_recent(RESULTS, image.key, Result(theirs_ms, ours_ms, relative_error(actual, expected)), 64)


def _step_ms(model: Any) -> tuple[float, Any]:
    """Return the time of a step, and the latent. The first run loads the model, and does not count."""
    from ....cuda.timing import now

    latent, times = _last.sample(model), list[float]()
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        started = now(model.load_device)
        _last.sample(model)
        times.append(now(model.load_device) - started)
    return 1000 * min(times) / _last.steps, latent


def _unpacked(packed: Any, shapes: Any) -> Any:
    """Split a video's latent from its sound's. They come to the sampler in one piece."""
    if not shapes or len(shapes) == 1:
        return packed
    from comfy import nested_tensor, utils

    return nested_tensor.NestedTensor(utils.unpack_latents(packed, shapes))


def streams_of(latent: Any) -> Any:
    """Return a video's latent and its sound's as one tensor."""
    import torch

    return torch.cat([stream.flatten() for stream in latent.unbind()]) if latent.is_nested else latent
