"""Measuring on the user's card: some steps of each of the last run's samplers, without engines and with them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ....core.errors import EngineError
from ....core.lru import keep_recent
from ....core.overrides import replaced
from ....core.policy import USE_PYTORCH
from ....core.reasons import Code
from .. import running
from . import runs
from .passes import MEASUREMENTS, Measurement, Pass

_STEPS, _ROUNDS, _ENOUGH_SECONDS = 4, 3, 2.0
# These hold other models, which ComfyUI must be free to drop.
_NOT_KEPT = "control", "hooks", "gligen", "additional_models"


class Sampling:
    """How to sample the first steps of a pass again. It keeps no model alive."""

    def __init__(self, guider: Any, source: Any, noise: Any, latent: Any, sigmas: Any, shapes: Any) -> None:
        """`source` refers weakly to the loader's own input, where that has other weights than the sampler's model."""
        self._conds = {
            side: [{name: value for name, value in cond.items() if name not in _NOT_KEPT} for cond in some]
            for side, some in guider.original_conds.items()
        }
        self._cfg = getattr(guider, "cfg", 1.0) if "negative" in self._conds else 1.0
        self._given, self._shapes, self._sigmas = (noise, latent), shapes, sigmas[: _STEPS + 1]
        self.model: Any = weakref.ref(guider.model_patcher)
        self._source, self.steps = source, len(self._sigmas) - 1
        # ComfyUI makes a new model for each change of a LoRA or a patch. Its hash must be taken while it lives.
        self.work = self.model, hash(self.model), noise.shape, self._cfg == 1, *map(len, self._conds.values())

    def stock_model(self) -> Any:
        from ..adapters.obstacles import KEY

        stock = ((self._source and self._source()) or self.model()).clone()
        for kind in list(stock.wrappers):
            stock.remove_wrappers_with_key(kind, KEY)
        return stock

    def __call__(self, model: Any) -> Any:
        from comfy import samplers

        plain = samplers.CFGGuider(model)
        plain.original_conds, plain.cfg = self._conds, self._cfg
        given, euler = (_unpacked(each, self._shapes) for each in self._given), samplers.sampler_object("euler")
        return streams_of(plain.sample(*given, euler, self._sigmas, disable_pbar=True, seed=1))


def run() -> Measurement:
    """Measure on ComfyUI's own thread, between two prompts. Returns the last sampler's result."""
    import torch

    last = runs.last()
    alive = [(each, again) for each, again in (last.samplings.values() if last else ()) if again.model()]
    if not alive:
        raise EngineError("There is no model to measure. Make an image first, with the switch on or through a loader.")
    if not (on_engines := [(each, again) for each, again in alive if each.report.engines]):
        raise EngineError("The last image ran in PyTorch. Measure once an image has run on the engine.")
    for name in (name for each, _ in on_engines for name in each.report.engines):
        if not running.store().find_intact(name):
            raise EngineError(f"{name} has been deleted or damaged. Measure once an image has run on another engine.")
    with torch.inference_mode():
        # PyTorch goes first, since its model unloads what the engines hold.
        theirs = [_time(again, again.stock_model()) for _, again in on_engines]
        return [_measure(*pair, *stock) for pair, stock in zip(on_engines, theirs, strict=True)][-1]


def _measure(original: Pass, again: Sampling, theirs: float, expected: Any) -> Measurement:
    """Time the engine, and compare it with PyTorch's seconds and latent."""
    from ....models.accuracy import relative_error
    from ..adapters.obstacles import KEY

    model = again.model()
    with runs.measuring() as own, _as_it_ran(model.get_attachment(KEY).selector, original):
        seconds, actual = _time(again, model)
    timed = min((each for passes in own.passes.values() for each in passes.all[1:]), key=lambda each: sum(each.calls))
    if not timed.report.engines or timed.report.engines.keys() - original.report.engines.keys():
        raise EngineError(f"The last image's engine did not run. {next(iter(timed.report.pytorch), '')}".strip())
    in_network, count = sum(timed.calls), len(timed.calls)
    per_call = (in_network + theirs - seconds) / count, in_network / count  # The sampler's own time is in both.
    error, to_ms = relative_error(actual, expected), 1000 / again.steps
    original.own_measurement = Measurement(theirs * to_ms, seconds * to_ms, error, per_call)
    return keep_recent(MEASUREMENTS, timed.key, original.own_measurement, 64)


@contextmanager
def _as_it_ran(selector: Any, original: Pass) -> Iterator[None]:
    """Hold a loader to a pass's engine. Meanwhile it orders nothing, and its calls count towards no build."""
    first, *others = original.report.engines
    pinned = replace(selector.preferences, engine=None if others else first, when_no_engine_fits=USE_PYTORCH)
    idle = {"extend": lambda *_, **__: Code.NOT_BUILT(), "note_time": lambda *_: None}
    with replaced(selector, preferences=pinned), replaced(selector.target, **idle):
        yield


def _time(again: Sampling, model: Any) -> tuple[float, Any]:
    """Return the seconds of the steps, and the latent. The first run loads the model, and does not count."""
    from ....cuda.timing import now

    latent, times = again(model), list[float]()
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        started = now(model.load_device)
        again(model)
        times.append(now(model.load_device) - started)
    return min(times), latent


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
