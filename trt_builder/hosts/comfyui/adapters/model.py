"""A clone of a MODEL whose network calls go through an accelerator."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ....core.policy import STOP
from ....core.reasons import Code, Reason
from ....cuda.graphs import uploaded
from ....graph.options import ATTENTION_OPTION
from ....runtime.accelerator import Accelerator
from ....runtime.call import Call
from ....runtime.factory import accelerator_for
from ....runtime.selection import EngineSelector, Preferences
from ....runtime.unet.call import UNetCall, fresh
from ..panel.benchmark import Sampling
from ..panel.node_states import begin
from ..panel.status import Status, passing_through
from ..weights import int8_copy
from ..weights.memory import bound_network, load_with_room, releasing_clone
from ..wrappers import innermost
from . import obstacles
from .attention import attention_under, own_attention
from .block_interceptor import block_call, caught, prompt_of
from .building import described, learning
from .control import ControlNets
from .obstacles import KEY

_PROMPT = "c_crossattn"


def with_engines(patcher: Any, preferences: Preferences, node_id: str | None = None) -> Any:
    """Return a clone of a MODEL that runs on engines, or the model itself if they can do nothing for it."""
    from comfy.patcher_extension import WrappersMP

    begin(node_id, engine=preferences.engine)
    with passing_through(node_id, stop=preferences.when_no_engine_fits == STOP):
        model, target = described(patcher, preferences.precision)
        if model is patcher:
            int8_copy.forget(patcher)
        selector = EngineSelector(target, preferences)
        selector.check_named_engine()
        accelerator = accelerator_for(bound_network(model, model.model.diffusion_model, selector), selector)
        source = None if model is patcher else weakref.ref(patcher)
        clone, ours = releasing_clone(model), ForwardInterceptor(accelerator, node_id, source)
        wrappers: dict[str, Any] = {WrappersMP.OUTER_SAMPLE: ours.sample}
        wrappers[WrappersMP.PREPARE_SAMPLING] = ours.load
        if ours.by_block:
            wrappers[WrappersMP.SAMPLER_SAMPLE] = ours.denoise
            wrappers[WrappersMP.APPLY_MODEL] = ours.apply
        else:
            wrappers[WrappersMP.DIFFUSION_MODEL] = innermost(ours.call)
        for kind, wrapper in wrappers.items():
            clone.remove_wrappers_with_key(kind, KEY)
            clone.add_wrapper_with_key(kind, KEY, wrapper)
        clone.set_attachments(KEY, accelerator)
        accelerator.load_ahead()
        return clone
    return patcher


class ForwardInterceptor:
    """ComfyUI's wrappers for one loader. Its MODEL, and all that later nodes clone from it, share them."""

    def __init__(self, accelerator: Accelerator, node_id: str | None, source: Any = None) -> None:
        """`source` refers weakly to the model that came in, if the accelerator's is a rounded copy."""
        self.accelerator, self._status, self._source = accelerator, Status(node_id), source
        self.by_block = accelerator.network.family.traced
        self._controlnets = ControlNets(accelerator)
        self._patcher: Any = None
        self._frozen: object = None

    def __deepcopy__(self, memo: Any) -> "ForwardInterceptor":
        """Stay one object when a node copies a whole model. The copy's network is bound when it samples."""
        return self

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap one image."""
        guider, accelerator = executor.class_obj, self.accelerator
        patcher, options = guider.model_patcher, guider.model_options  # These options are this image's own copy.
        obstacle = obstacles.in_patcher(patcher, accelerator.network.module)
        foreign = obstacles.has_foreign_wrappers(patcher, options)
        if obstacle:
            for kind in ("diffusion_model", "apply_model", "sampler_sample", "prepare_sampling"):
                options["transformer_options"]["wrappers"].get(kind, {}).pop(KEY, None)
        elif not accelerator.in_image:  # For hooks, ComfyUI samples with another copy of a model under dynamic VRAM.
            accelerator.network = bound_network(patcher, patcher.model.diffusion_model, accelerator.selector)
        if foreign and not obstacle:
            options["model_function_wrapper"] = functools.partial(self._around, options.get("model_function_wrapper"))
        outer, conds = (self._patcher, self._frozen), guider.conds

        def image() -> Any:
            report, guider.conds = accelerator.report, {side: [dict(each) for each in conds[side]] for side in conds}
            in_use = {} if obstacle or accelerator.suspended else guider.conds
            if obstacle:
                accelerator.allow(obstacle)
            with (
                int8_copy.widened_for(obstacles.controls_in(guider.conds)),
                self._controlnets.image(patcher, in_use, self._frozen) as report.controlnets,
            ):
                result = executor(*args, **kwargs)
            if not report.engines and not report.fallbacks:
                report.remark(Code.PYTORCH_RAN(obstacle or Code.NO_CALL()))
            return result

        self._patcher = patcher
        plain = len(args) > 5 and obstacles.sampler_is_the_hosts(guider, sampler=args[2], callback=args[5])
        self._frozen = object() if plain and not foreign and obstacles.weights_are_frozen(patcher, options) else None
        try:
            again = None
            if len(args) > 3 and hasattr(guider, "original_conds"):
                again = Sampling(guider, self._source, args[0], args[1], args[3], kwargs.get("latent_shapes"))
            with learning(accelerator.selector):
                return self._status.render(accelerator, image, again)
        finally:
            self._patcher, self._frozen = outer

    def load(self, executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap the loading of an image's models."""
        return load_with_room(self.accelerator, self._frozen, lambda: executor(patcher, *args, **kwargs), patcher)

    def denoise(self, executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap an image's steps. Its prompts go to the card now, unless other code might expect them in RAM."""
        for conds in (each["model_conds"] for side in guider.conds.values() for each in side) if self._frozen else ():
            if isinstance(prompt := getattr(conds.get(_PROMPT), "cond", None), Tensor):
                conds[_PROMPT] = conds[_PROMPT]._copy_with(uploaded(prompt, self.accelerator.network.device))
        return executor(guider, *args, **kwargs)

    def apply(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Wrap one use of a model that runs block by block. Not all of those have a wrapper for the network alone."""
        if self._patcher is None or executor.class_obj.diffusion_model is not self.accelerator.network.module:
            return self.accelerator.in_pytorch(functools.partial(executor, *args, **kwargs), Code.NO_SAMPLER())
        if len(args) > 3 and isinstance(args[3], Tensor):  # The prompt, if it is still in RAM.
            args = *args[:3], uploaded(args[3], args[0].device), *args[4:]
        with caught(self.accelerator, self._weights(), self._frozen):
            return self._controlnets.with_patches(functools.partial(executor, *args, **kwargs), args)

    def call(self, executor: Any, *args: Any, **conds: Any) -> Tensor:
        """Wrap one call of a UNet."""
        accelerator, original = self.accelerator, executor.original
        network: Any = accelerator.network
        by_a_sampler = len(args) == 6 and self._patcher is not None and executor.class_obj is network.module
        if obstacle := obstacles.in_host() if by_a_sampler else Code.NO_SAMPLER():
            return accelerator.in_pytorch(functools.partial(original, *args, **conds), obstacle)
        latent, timestep, prompt, label, control, options = args
        attention = attention_under(options)
        patch = attention if isinstance(attention, Reason) else None
        patch = patch or obstacles.patch_in_call(executor, self._patcher, control, options, conds, network.can_read)

        def forward(own: dict[str, Any], given: dict[str, Any]) -> Tensor:
            return original(*(given[name] for name in ("latent", "timestep", "prompt", "label", "control")), dict(own))

        output = accelerator.run(
            UNetCall.of(
                functools.partial(forward, {key: options[key] for key in options.keys() & {ATTENTION_OPTION}}),
                {"latent": latent, "timestep": timestep, "prompt": prompt, "label": label, "control": control},
                weights=self._weights(),
                prompt=prompt_of(options, self._frozen),
                guided=len(options.get("cond_or_uncond", ())) == 2 and not (control or {}).get("input"),
                original=lambda: original(*args[:4], control if patch else fresh(control), options, **conds),
                patch=patch,
                frozen=self._frozen,
                attention=None if isinstance(attention, Reason) else attention,
                exact=functools.partial(forward, network.host.exact_options),
            )
        )
        for residuals in () if patch else (control or {}).values():
            if isinstance(residuals, list):
                residuals.clear()  # The host's forward uses them up, and a wrapper that calls twice can tell.
        return output

    def _around(self, theirs: Callable[..., Tensor] | None, apply_model: Any, step: dict[str, Any]) -> Tensor:
        """Wrap all other wrappers of a step. Some of them, as step caches do, call the blocks by themselves."""
        accelerator, conds = self.accelerator, step["c"]

        def work() -> Tensor:
            return theirs(apply_model, step) if theirs else apply_model(step["input"], step["timestep"], **conds)

        def like() -> Call | Reason:
            """Return a call like the network's, as near as the step's own arguments tell."""
            dtype = getattr(torch, accelerator.network.dtype)
            given = {
                name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in conds.items()
            }
            given.pop("c_concat", None)
            latent, prompt = step["input"].to(dtype), given.pop("c_crossattn", None)
            if self.by_block:
                given |= {"latent": latent, "timestep": step["timestep"], "context": prompt}
                return block_call(accelerator, given, work, self._weights())
            inputs, attention = {"latent": latent, "prompt": prompt}, own_attention(conds["transformer_options"])
            return obstacles.in_host() or UNetCall.of(None, inputs, weights=self._weights(), attention=attention)

        return accelerator.run_around(work, like)

    def _weights(self) -> Hashable:
        return self._patcher.patches_uuid, id(self._patcher.current_hooks)
