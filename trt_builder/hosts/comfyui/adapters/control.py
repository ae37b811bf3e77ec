"""Running an image's ControlNets and model patches on engines: a UNet's on its own, a transformer's each on theirs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ....core.errors import NotCovered, UnsupportedModel
from ....core.overrides import replaced
from ....core.policy import BUILD, STOP
from ....core.reasons import Code, Reason
from ....runtime.accelerator import Accelerator
from ....runtime.factory import accelerator_for
from ....runtime.guards.patches import patch_on
from ....runtime.report import Report
from ....runtime.selection import EngineSelector, Preferences
from ....runtime.unet.call import UNetCall
from ..private_api import CONTROLNETS, STAGES, missing, require
from ..weights.memory import bound_network, releasing_clone
from . import obstacles
from .attention import attention_under
from .stage import Stage

_RENAMED = {"x": "latent", "timesteps": "timestep", "context": "prompt"}


class ControlNets:
    def __init__(self, accelerator: Accelerator) -> None:
        self._selector, self._is_traced = accelerator.selector, accelerator.network.family.traced
        self._latest: dict[Any, _StandIn | Stage | Reason] = {}
        """By network, those of the last image."""
        self._patches: list[Stage] = []

    @contextmanager
    def image(self, patcher: Any, conds: dict[str, list[dict[str, Any]]], frozen: object) -> Iterator[list[Report]]:
        """Stand in for the ControlNets' models until the image ends. Gives a report for each, and for each patch."""
        before, self._latest, reports = self._latest, {}, list[Report]()

        def opened(key: Any, make: Callable[[], "_StandIn | Stage"]) -> Any:
            if key not in self._latest:
                ours = self._latest[key] = before.pop(key) if key in before else _or_why_not(make)
                if not isinstance(ours, Reason):
                    stack.enter_context(ours.accelerator.image())
                reports.append(Report(remarks=[ours]) if isinstance(ours, Reason) else ours.accelerator.report)
            return self._latest[key]

        with ExitStack() as stack:
            for control in obstacles.controls_in(conds):
                model = getattr(control, "control_model", None)
                ours = opened(control if model is None else model, functools.partial(self._stand_in, control))
                if isinstance(ours, _StandIn) and self._takes(control):
                    ours.frozen = frozen
                    stack.enter_context(replaced(control, control_model=ours, control_model_wrapped=ours.patcher))
            patches = patcher.model_patches_models() if conds and self._is_traced and not missing(STAGES) else ()
            stages = (opened(x.model, functools.partial(self._stage, x, "model patch", None)) for x in patches)
            stack.enter_context(replaced(self, _patches=[x for x in dict.fromkeys(stages) if isinstance(x, Stage)]))
            for unused in (each for each in before.values() if not isinstance(each, Reason)):
                unused.accelerator.network.release()
            self._latest = {key: ours for key, ours in self._latest.items() if not isinstance(ours, Reason)}
            yield reports

    def with_patches(self, work: Callable[[], Any], given: Any) -> Any:
        """Run one use of the model. Its patches call their own networks' blocks from within."""
        for stage in self._patches:
            work = functools.partial(stage.accelerator.run, stage.call_of(work, given))
        return work()

    def _stand_in(self, control: Any) -> "_StandIn":
        require(CONTROLNETS)
        if not self._takes(control):
            raise NotCovered(Code.OTHER_CONTROLNET(type(control).__name__))
        patcher = releasing_clone(control.control_model_wrapped)
        if self._is_traced:
            dtype = control.manual_cast_dtype or control.control_model.dtype
            return _OfATransformer(patcher, self._stage(patcher, "ControlNet", dtype))
        return _OfAUNet(patcher, self._selector)

    def _stage(self, patcher: Any, role: str, dtype: torch.dtype | None) -> Stage:
        """Return a stage that is built as the model's own new calls are. By default it computes as the model does."""
        own = self._selector.preferences
        policy = BUILD if own.when_no_engine_fits == STOP else own.when_no_engine_fits
        preferences = Preferences(None, own.backend, policy, wait=own.wait or own.when_no_engine_fits == STOP)
        dtype = dtype or getattr(torch, self._selector.target.architecture.dtype)
        return Stage(patcher, patcher.model, role, dtype, preferences)

    def _takes(self, control: Any) -> bool:
        from comfy.cldm.cldm import ControlNet as Model
        from comfy.controlnet import ControlNet

        if self._is_traced:
            return type(control).__module__ == ControlNet.__module__ and hasattr(control, "control_model_wrapped")
        return type(control) is ControlNet and type(control.control_model) is Model


def _or_why_not(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except NotCovered as error:
        return error.reason
    except UnsupportedModel as error:
        return Code.PYTORCH_RAN(Code.UNSUPPORTED_MODEL(error))


class _StandIn:
    """Takes the place of the model in ComfyUI's `ControlNet`."""

    def __init__(self, patcher: Any, accelerator: Accelerator) -> None:
        self.patcher, self.accelerator = patcher, accelerator
        self.frozen: object = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.patcher.model, name)


class _OfATransformer(_StandIn):
    def __init__(self, patcher: Any, stage: Stage) -> None:
        super().__init__(patcher, stage.accelerator)
        self._stage = stage

    def __call__(self, **arguments: Any) -> Any:
        work = functools.partial(self.patcher.model, **arguments)
        return self.accelerator.run(self._stage.call_of(work, arguments))


class _OfAUNet(_StandIn):
    def __init__(self, patcher: Any, selector: EngineSelector) -> None:
        super().__init__(patcher, accelerator_for(bound_network(patcher, patcher.model, selector), selector))

    def __call__(self, **arguments: Any) -> Any:
        network = self.patcher.model
        original = functools.partial(network, **arguments)
        inputs = {_RENAMED.get(name, name): value for name, value in arguments.items()}
        accelerator, weights, attention = self.accelerator, self.patcher.patches_uuid, attention_under({})
        if obstacle := obstacles.in_host():
            return accelerator.in_pytorch(original, obstacle)

        def forward(given: dict[str, Any]) -> Any:
            return network(**{name: given[_RENAMED.get(name, name)] for name in names})

        names = list(arguments)
        hints: dict[str, Any] = {"prompt": self.frozen, "frozen": self.frozen}
        patch, own = (attention, None) if isinstance(attention, Reason) else (_patch(network, arguments), attention)
        return accelerator.run(
            UNetCall.of(forward, inputs, weights=weights, original=original, patch=patch, attention=own, **hints)
        )


def _patch(network: Any, arguments: dict[str, Any]) -> Reason | None:
    if getattr(network, "control_add_embedding", None) is not None:
        return Code.UNION_CONTROLNET()
    if other := next((name for name, value in arguments.items() if not isinstance(value, Tensor)), None):
        return Code.UNKNOWN_ARGUMENT(other)
    return patch_on(network, "comfy", name="the model") or obstacles.replaced_between_blocks()
