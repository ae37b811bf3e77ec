"""Decoding, and the wait from the sampler's start to pixels."""

import functools
from typing import Any

from torch import Tensor

from ..core.errors import EngineError
from ..core.reasons import Code
from .compare import in_turns
from .fixtures.comfyui_stages import STAGES
from .fixtures.comfyui_vaes import seeded_vae
from .meters import allocated_gib, card_time, measuring, say, take_turns
from .options import OURS, STOCK
from .stages import accelerator_of, holders_of, see_the_trial_through, settle
from .workload import Result, Workload

_BY_A_TRIAL = Code.ON_TRIAL, Code.ENGINE_SLOWER


class Decoders:
    """Stock ComfyUI's decoder and ours, each from a file of its own."""

    def __init__(self, work: Workload, latent: Tensor) -> None:
        say("building the VAE's engine")
        self._work = work
        if work.vae in STAGES:
            self._vaes = holders_of(work.vae, work.options, work.checkpoint.parent)
        else:
            stock, source = (seeded_vae(work.vae, work.checkpoint.with_name(f"{x}.safetensors")) for x in (STOCK, OURS))
            self._vaes = {STOCK: stock, OURS: work.accelerate_vae(source)}
        settle(functools.partial(self._vaes[OURS].decode, latent), work.options)
        self._runs = {way: functools.partial(self._decode, way, latent) for way in self._vaes}
        self._runs[STOCK]()

    def in_turns(self) -> dict[str, Result]:
        return take_turns(self._runs, max(3, self._work.options.rounds), self._work.device)

    def figures(self, models: dict[str, Any]) -> Result:
        work = self._work
        with measuring("all ways to pixels"):
            see_the_trial_through(self._runs[OURS], accelerator_of(self._vaes[OURS], "decode"))
            rows = self.in_turns()
            for way, run in self._runs.items():
                rows[way]["peak_vram_gib"] = allocated_gib(run, work.device)
            whole = in_turns(work, {way: functools.partial(self._image, way, model) for way, model in models.items()})
        say(f"decoding: {rows}. To pixels: {whole}")
        speedup = round(rows[STOCK]["image_ms"] / rows[OURS]["image_ms"], 3)
        return {"decode": {"ways": rows, "speedup_vs_stock": speedup}, "to_pixels": {"ways": whole}}

    def card_times(self) -> dict[str, Result]:
        return {way: card_time(run) for way, run in self._runs.items() if self._work.device.type == "cuda"}

    def _image(self, way: str, model: Any, steps: int | None) -> Tensor:
        latent = self._work.video_or_image(model, steps)
        return latent if steps else self._decode(OURS if way.startswith(OURS) else STOCK, latent)

    def _decode(self, way: str, latent: Tensor) -> Tensor:
        pixels = self._vaes[way].decode(latent)
        if way == OURS:
            report = accelerator_of(self._vaes[way], "decode").report
            if (report.pytorch or not report.engines) and report.codes.isdisjoint(_BY_A_TRIAL):
                raise EngineError(f"The engine did not decode. {report}")
            for note in report.notes:
                say(note)
        return pixels
