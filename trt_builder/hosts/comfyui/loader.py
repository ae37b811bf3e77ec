"""A clone of a MODEL whose network calls go through an accelerator."""

import functools
from typing import Any

from torch import Tensor

from ...runtime.accelerator import Accelerator
from ...runtime.block_accelerator import accelerator_for
from ...runtime.call import Call, fresh
from ...runtime.choice import Chooser, Preferences
from . import obstacles, running
from .block_interceptor import caught
from .building import check_fp8
from .control import ControlNets
from .describe import describe
from .describe_blocks import family_of
from .memory import load_with_room, release_on_detach
from .obstacles import KEY
from .resident import resident_clone
from .status import Status

_NO_SAMPLER = "The network was not called by a sampler."


def with_engines(patcher: Any, preferences: Preferences, node_id: str | None = None) -> Any:
    from comfy.patcher_extension import WrappersMP

    chooser = Chooser(running.store(), describe(patcher), running.host(), patcher.load_device, preferences)
    check_fp8(chooser.architecture, preferences.precision)
    chooser.check_named_engine()
    clone, obstacle = resident_clone(patcher)
    interceptor = ForwardInterceptor(accelerator_for(clone.model.diffusion_model, chooser), obstacle, node_id)
    by_block = family_of(chooser.architecture) is not None
    wrappers = {
        WrappersMP.OUTER_SAMPLE: interceptor.sample,
        WrappersMP.PREPARE_SAMPLING: functools.partial(load_with_room, interceptor.accelerator),
        WrappersMP.APPLY_MODEL if by_block else WrappersMP.DIFFUSION_MODEL: interceptor.apply
        if by_block
        else interceptor.call,
    }
    for kind, wrapper in wrappers.items():
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    release_on_detach(clone, interceptor.accelerator)
    clone.set_attachments(KEY, interceptor.accelerator)
    return clone


class ForwardInterceptor:
    """Shared by the loader's MODEL and all that later nodes clone from it."""

    def __init__(self, accelerator: Accelerator, obstacle: str | None, node_id: str | None) -> None:
        self.accelerator, self._obstacle, self._status = accelerator, obstacle, Status(node_id)
        self._controlnets = ControlNets(accelerator.chooser)
        self._patcher: Any = None
        self._steady_image: object = None
        self._alone: object = None

    def __deepcopy__(self, memo: Any) -> "ForwardInterceptor":
        """A node may copy a whole model. The copy has another network, and so runs in PyTorch."""
        return self

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps one image."""
        guider = executor.class_obj
        patcher, options = guider.model_patcher, guider.model_options
        obstacle = self._obstacle or obstacles.in_patcher(patcher, self.accelerator.network)
        if obstacle:  # These options are this image's own copy.
            for kind in ("diffusion_model", "apply_model", "prepare_sampling"):
                options["transformer_options"]["wrappers"].get(kind, {}).pop(KEY, None)
        outer = self._patcher, self._steady_image, self._alone
        self._patcher = patcher
        self._steady_image = object() if obstacles.weights_are_steady(patcher, options) else None
        plain = len(args) > 5 and obstacles.sampler_is_the_hosts(guider, sampler=args[2], callback=args[5])
        self._alone = self._steady_image if plain else None
        try:
            with self._status.image(self.accelerator):
                report = self.accelerator.report
                conds = {} if obstacle else guider.conds
                with self._controlnets.image(conds, self._steady_image, self._alone) as reports:
                    report.controlnets = reports
                    result = executor(*args, **kwargs)
                if not report.engines and not report.pytorch:
                    report.note(f"PyTorch ran. {obstacle or 'No call of the network reached the loader.'}")
            return result
        finally:
            self._patcher, self._steady_image, self._alone = outer

    def apply(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps one use of a model that runs block by block. Not all of those have a wrapper for the network alone."""
        if self._patcher is None or executor.class_obj.diffusion_model is not self.accelerator.network:
            return self.accelerator.ran_in_pytorch(executor(*args, **kwargs), _NO_SAMPLER)
        with caught(self.accelerator, self._patcher):
            return executor(*args, **kwargs)

    def call(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps one call of the network. A replay would skip the wrappers inside ours, so ours goes innermost."""
        innermost = functools.partial(self._run, executor)
        later = executor.wrappers[executor.idx + 1 :]
        if not later:
            return innermost(*args, **kwargs)
        return type(executor).new_class_executor(innermost, executor.class_obj, later).execute(*args, **kwargs)

    def _run(self, executor: Any, *args: Any, **conds: Any) -> Tensor:
        accelerator, original, patcher = self.accelerator, executor.original, self._patcher
        if len(args) != 6 or patcher is None or executor.class_obj is not accelerator.network:
            return accelerator.ran_in_pytorch(original(*args, **conds), _NO_SAMPLER)
        if obstacle := obstacles.in_host():
            return accelerator.ran_in_pytorch(original(*args, **conds), obstacle)
        latent, timestep, prompt, label, control, options = args
        patch = obstacles.patch_in_call(executor, patcher, control, options, conds)
        if obstacles.replaced_attention():  # An option that they do not know keeps transformers off their plans.
            options = options | {f"{KEY}_hosts_attention": True}

        def forward(given: dict[str, Any]) -> Tensor:
            return original(given["latent"], given["timestep"], given["prompt"], given["label"], given["control"], {})

        def as_given() -> Tensor:
            return original(*args[:4], control if patch else fresh(control), options, **conds)

        output = accelerator.run(
            Call(
                forward,
                {"latent": latent, "timestep": timestep, "prompt": prompt, "label": label, "control": control},
                weights=(patcher.patches_uuid, id(patcher.current_hooks)),
                prompt=self._steady_image and (self._steady_image, tuple(options.get("uuids", ()))),
                steady=self._steady_image,
                guided=len(options.get("cond_or_uncond", ())) == 2 and not (control or {}).get("input"),
                original=as_given,
                patch=patch,
                alone=self._alone,
            )
        )
        for residuals in () if patch else (control or {}).values():
            if isinstance(residuals, list):
                residuals.clear()  # The host's forward uses them up, and a wrapper that calls twice can tell.
        return output
