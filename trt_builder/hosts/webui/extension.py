"""What the extension adds to WebUI and Forge: two settings, a tab, and a look at each step of a sampler."""

from typing import Any

from ...core.policy import BUILD, POLICIES
from ...runtime.selection import Preferences
from . import running
from .interceptor import ForwardInterceptor
from .passes import Pass

ENABLED, WHEN_NO_ENGINE_FITS = "trt_builder_enabled", "trt_builder_when_no_engine_fits"
_TAB = "TensorRT", "trt_builder"


def register() -> None:
    from modules import script_callbacks

    if refusal := running.refusal():
        print(f"TRT Builder: {refusal}")
        script_callbacks.on_ui_tabs(lambda: _tab_that_says(refusal))
        return
    # Unlike a script's methods, these also see a refiner's switch, and the passes that other extensions start.
    steps = _Steps()
    script_callbacks.on_cfg_denoiser(steps.before)
    script_callbacks.on_cfg_after_cfg(steps.after)
    script_callbacks.on_ui_settings(_add_settings)
    script_callbacks.on_ui_tabs(_tabs)


class _Steps:
    def __init__(self) -> None:
        self._pass: Pass | None = None
        self._is_last = False

    def before(self, step: Any) -> None:
        from modules import shared

        denoiser = step.denoiser
        if denoiser.step == 0:
            self._begin(denoiser.p)
        self._is_last = denoiser.step + 1 >= denoiser.total_steps
        if self._pass:
            self._pass.before_step(shared.sd_model)

    def after(self, step: Any) -> None:
        if self._pass:
            self._pass.after_step(self._is_last)

    def _begin(self, processing: Any) -> None:
        from modules import shared

        if self._pass:
            self._pass.end()
        self._pass = None
        if getattr(shared.opts, ENABLED):
            self._pass = Pass(processing, Preferences(when_no_engine_fits=getattr(shared.opts, WHEN_NO_ENGINE_FITS)))
        elif interceptor := ForwardInterceptor.of(running.adapter().network(shared.sd_model)):
            interceptor.release()


def _add_settings() -> None:
    import gradio
    from modules import shared

    place: dict[str, Any] = {"section": ("trt_builder", "TensorRT"), "category_id": "sd"}
    shared.opts.add_option(ENABLED, shared.OptionInfo(False, "Run the diffusion model on TensorRT engines", **place))
    policy = shared.OptionInfo(BUILD, "When no engine fits", gradio.Radio, {"choices": list(POLICIES)}, **place)
    shared.opts.add_option(WHEN_NO_ENGINE_FITS, policy)


def _tab_that_says(text: str) -> list[tuple[Any, str, str]]:
    import gradio

    with gradio.Blocks(analytics_enabled=False) as tab:
        gradio.Markdown(text)
    return [(tab, *_TAB)]


def _tabs() -> list[tuple[Any, str, str]]:
    from modules import shared

    from ...ui.actions import Actions
    from ...ui.page import page

    def state() -> str:
        if getattr(shared.opts, ENABLED):
            return "Engines are on. Each image's info text says what ran."
        return "Engines are off. Turn them on under Settings > TensorRT."

    store, name = running.store(), "forge" if running.is_forge() else "webui"
    store.tidy_soon()
    actions = Actions(store, running.adapter().device(), lambda _: running.loaded_target(), state, name, running.host)
    return [(page(actions, asks_for_checkpoint=False), *_TAB)]
