"""A clone of a MODEL whose network calls go through an accelerator."""

import functools
import logging
from typing import Any

from torch import Tensor

from ... import backends
from ...build.jobs import JOBS, Job
from ...errors import TRTBuilderError
from ...runtime.accelerator import Accelerator
from ...runtime.call import Call
from ...runtime.choice import Chooser, Preferences
from . import obstacles, running
from .describe import describe
from .obstacles import KEY
from .resident import resident_clone

log = logging.getLogger(__name__)


def with_engines(patcher: Any, preferences: Preferences, node_id: str | None = None) -> Any:
    from comfy.patcher_extension import CallbacksMP, WrappersMP

    chooser = Chooser(running.store(), describe(patcher), running.host(), patcher.load_device, preferences)
    chooser.check_named_engine()
    clone, obstacle = resident_clone(patcher)
    seam = Seam(Accelerator(clone.model.diffusion_model, chooser), obstacle, node_id)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, seam.sample), (WrappersMP.DIFFUSION_MODEL, seam.call)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    clone.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    clone.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, seam.detached)
    clone.set_attachments(KEY, seam.accelerator)
    return clone


class Seam:
    """Shared by the loader's MODEL and all that later nodes clone from it."""

    def __init__(self, accelerator: Accelerator, obstacle: str | None, node_id: str | None) -> None:
        self.accelerator, self._obstacle, self._node_id = accelerator, obstacle, node_id
        self._patcher: Any = None
        self._steady_image: object = None
        self._logged = ""

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps one image."""
        guider, token = executor.class_obj, object()
        patcher, options = guider.model_patcher, guider.model_options
        obstacle = self._obstacle or obstacles.in_patcher(patcher, self.accelerator.network)
        if obstacle:  # These options are this image's own copy.
            options["transformer_options"]["wrappers"].get("diffusion_model", {}).pop(KEY, None)
        outer = self._patcher, self._steady_image
        self._patcher = patcher
        self._steady_image = token if obstacles.weights_are_steady(patcher, options) else None
        running.sampling.add(token)
        try:
            with self.accelerator.image():
                result = executor(*args, **kwargs)
            report = self.accelerator.report
            if not report.engines and not report.pytorch:
                report.note(f"PyTorch ran. {obstacle or 'No call of the network reached the loader.'}")
            self._show_report()
            return result
        except TRTBuilderError as error:
            running.show(self._node_id, str(error))
            raise
        finally:
            running.sampling.discard(token)
            self._patcher, self._steady_image = outer

    def call(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps one call of the network. A replay would skip the wrappers inside ours, so ours goes innermost."""
        innermost = functools.partial(self._run, executor)
        later = executor.wrappers[executor.idx + 1 :]
        if not later:
            return innermost(*args, **kwargs)
        return type(executor).new_class_executor(innermost, executor.class_obj, later).execute(*args, **kwargs)

    def detached(self, patcher: Any, unloaded: bool, *args: Any, **kwargs: Any) -> None:
        """ComfyUI also detaches a model just to load it again, as each of our own images starts."""
        if unloaded or not self.accelerator.in_image:
            self.accelerator.release(plans_too=unloaded)

    def _run(self, executor: Any, *args: Any, **conds: Any) -> Tensor:
        accelerator, original, patcher = self.accelerator, executor.original, self._patcher
        if len(args) != 6 or patcher is None:
            return accelerator.ran_in_pytorch(original(*args, **conds), "The network was not called by a sampler.")
        latent, timestep, prompt, label, control, options = args
        if obstacle := obstacles.in_call(executor, accelerator.network, control, options, conds):
            return accelerator.ran_in_pytorch(original(*args, **conds), obstacle)

        def forward(given: dict[str, Any]) -> Tensor:
            return original(given["latent"], given["timestep"], given["prompt"], given["label"], given["control"], {})

        inputs = {"latent": latent, "timestep": timestep, "prompt": prompt, "label": label, "control": control}
        same_prompt = self._steady_image and (self._steady_image, tuple(options.get("uuids", ())))
        weights = patcher.patches_uuid, id(patcher.current_hooks)
        guided = len(options.get("cond_or_uncond", ())) == 2 and not (control or {}).get("input")
        output = accelerator.run(Call(forward, inputs, weights, same_prompt, self._steady_image, guided))
        for residuals in (control or {}).values():
            if isinstance(residuals, list):
                residuals.clear()  # The host's forward uses them up, and a wrapper that calls twice can tell.
        return output

    def _show_report(self) -> None:
        chooser, report, node_id = self.accelerator.chooser, self.accelerator.report, self._node_id
        if chooser.device.type == "cuda" and (problem := backends.tensorrt_problem()):
            report.note(problem)
        text = str(report)
        if text != self._logged:
            log.info("TRT Builder: %s", text.replace("\n", " "))
        self._logged = text
        running.show(node_id, text)

        def show_job(job: Job) -> None:
            if not job.is_pending:
                running.show(node_id, f"{running.statuses.get(node_id or '', text)}\n{job}")

        for job in JOBS.pending(chooser.store):
            if job.request.spec.architecture.id == chooser.architecture.id:
                job.listen(node_id, show_job)
