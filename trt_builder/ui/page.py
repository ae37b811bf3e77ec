"""The page's layout. It uses only what Gradio has had from 3.41 to today."""

import functools
import time
from collections.abc import Callable
from typing import Any

import gradio

from .. import backends
from .actions import DECLINED, Actions, is_an_error

PRESETS = {
    "512x512": ("512", "512", "1"),
    "512x768": ("512", "768", "1"),
    "768x768": ("768", "768", "1"),
    "1024x1024": ("1024", "1024", "1"),
    "832x1216": ("832", "1216", "1"),
    "512 to 1024, up to 4 images": ("512-1024", "512-1024", "1-4"),
    "768 to 1536, up to 2 images": ("768-1024-1536", "768-1024-1536", "1-2"),
}

_STYLE = """<style>
.trt-text table { width: 100%; border-collapse: collapse; }
.trt-text th, .trt-text td { padding: 6px 10px; text-align: left; border: 1px solid var(--border-color-primary); }
.trt-text p { margin: 6px 0; overflow-wrap: anywhere; }
.trt-text progress { width: 100%; }
.trt-text td { overflow-wrap: break-word; }
.trt-text p.trt-failed, .trt-text .trt-failed td { color: #c81e1e; }
.dark .trt-text p.trt-failed, .dark .trt-text .trt-failed td { color: #f87171; }
@media (max-width: 760px) {
    .trt-text table, .trt-text tbody, .trt-text tr, .trt-text td { display: block; overflow-wrap: anywhere; }
    .trt-text table, .trt-text td { padding: 0 !important; border: none !important; }
    .trt-text tr { margin-bottom: 8px; padding: 6px; border: 1px solid var(--border-color-primary); }
    .trt-text tr:first-child, .trt-text td:empty { display: none; }
    .trt-text td::before { content: attr(title) ": "; font-weight: bold; }
}
</style>"""

# Gradio's own timers differ from release to release, and in 3.41 each holds a worker of the queue for good.
_KEEP_REFRESHING = """() => {
    window.trtBuilderTimer ??= setInterval(() => {
        const button = (window.gradioApp?.() ?? document).querySelector("#trt_refresh");
        if (button?.offsetParent && !document.hidden) button.click();
    }, 1500);
}"""
_ASK_FIRST = f"""engine => !engine || confirm("Delete " + engine + "?") ? engine : "{DECLINED}" """
_JS = "_js" if (_IS_3 := gradio.__version__.startswith("3.")) else "js"
# Later releases drop a click while the last one is being answered.
_EACH_CLICK: dict[str, Any] = {} if _IS_3 else {"trigger_mode": "multiple"}
_QUIET: dict[str, Any] = {"show_progress": "hidden", "queue": False}
_ANSWER_SECONDS = 8


def page(actions: Actions, asks_for_checkpoint: bool) -> Any:
    with gradio.Blocks(title="TRT Builder", analytics_enabled=False) as blocks:
        with gradio.Row():
            with gradio.Column():
                inputs, build = _build_form(asks_for_checkpoint)
            with gradio.Column():
                message, jobs = _text("trt_message"), _text("trt_jobs")
                with gradio.Row():
                    cancel = gradio.Button("Cancel", elem_id="trt_cancel", min_width=100)
                    retry = gradio.Button("Retry failed", elem_id="trt_retry", min_width=100)
                    clear = gradio.Button("Clear finished", elem_id="trt_clear", min_width=100)
                    refresh = gradio.Button("Refresh", elem_id="trt_refresh", min_width=100)
        engines = _text("trt_engines")
        with gradio.Row():
            chosen = gradio.Dropdown([], label="Engine", elem_id="trt_engine", allow_custom_value=True, scale=3)
            chosen.do_not_save_to_config = True
            tune = gradio.Button("Tune now", elem_id="trt_tune")
            rebuild = gradio.Button("Rebuild", elem_id="trt_rebuild")
            delete = gradio.Button("Delete", variant="stop", elem_id="trt_delete")
            check = gradio.Button("Check the set-up", elem_id="trt_check")
        answer, findings = _text("trt_answer"), _text("trt_findings")
        shown, expires = gradio.State(None), gradio.State(None)
        gradio.HTML(_STYLE)

        def look(before: Any, choice: str | None, until: float | None) -> dict[Any, Any]:
            """Return only what has changed, so that a selection or an open list survives."""
            now = actions.jobs(), *actions.engines()
            lost = {} if choice in now[2] else {"value": None}
            updates = {jobs: now[0], engines: now[1], chosen: gradio.update(choices=now[2], **lost)}
            pairs = zip(updates.items(), now, before or (None,) * 3, strict=True)
            expired = {message: "", answer: "", expires: None} if until and time.time() > until else {}
            return {shown: now} | dict(update for update, new, old in pairs if new != old) | expired

        def answered(button: Any, action: Callable[..., str], given: Any, place: Any, **options: Any) -> None:
            """Show an answer beside its button, in place of the last one. Only an error stays until the next."""

            def act(*values: Any) -> dict[Any, Any]:
                said = action(*values)
                until = None if is_an_error(said) else time.time() + _ANSWER_SECONDS
                return {message: "", answer: "", expires: until} | {place: said}

            act.__name__ = action.__name__  # Gradio names its routes after the functions.
            button.click(act, given, [message, answer, expires], **_QUIET, **options)

        answered(build, actions.build, inputs, message, **_EACH_CLICK)  # In a queue, Cancel could overtake it.
        for button, action in ((clear, actions.clear), (cancel, actions.cancel), (retry, actions.retry)):
            answered(button, action, None, message)
        answered(tune, actions.tune, chosen, answer)
        answered(rebuild, actions.rebuild, chosen, answer)
        answered(delete, actions.delete, chosen, answer, **{_JS: _ASK_FIRST})
        check.click(actions.check, None, findings)
        looked_at = [shown, jobs, engines, chosen, message, answer, expires]
        refresh.click(look, [shown, chosen, expires], looked_at, **_QUIET)
        blocks.load(None, **{_JS: _KEEP_REFRESHING})
    return blocks


def _build_form(asks_for_checkpoint: bool) -> tuple[list[Any], Any]:
    where = "A .safetensors file, or a diffusers folder"
    checkpoint = gradio.Textbox(label="Checkpoint", info=where, visible=asks_for_checkpoint, elem_id="trt_checkpoint")
    first = next(iter(PRESETS))
    with gradio.Row(elem_id="trt_preset"):
        presets = {name: gradio.Button(name, size="sm", min_width=90) for name in PRESETS}
    with gradio.Row():
        spans = [
            gradio.Textbox(value, label=label, elem_id=f"trt_{label.split()[0].lower()}", min_width=100, max_lines=1)
            for label, value in zip(("Width", "Height", "Batch size"), PRESETS[first], strict=True)
        ]
        backend = gradio.Dropdown(list(backends.NAMES), value=backends.AUTO, label="Backend", min_width=100)
    gradio.Markdown("Each takes a number, a range such as 512-1024, or smallest-usual-largest. One size runs fastest.")
    for name, button in presets.items():
        button.click(functools.partial(PRESETS.get, name), None, spans, **_QUIET)
    label = "Build engine" if asks_for_checkpoint else "Build engine for the loaded checkpoint"
    return [checkpoint, *spans, backend], gradio.Button(label, variant="primary", elem_id="trt_build")


def _text(name: str) -> Any:
    return gradio.HTML(elem_id=name, elem_classes=["trt-text"])
