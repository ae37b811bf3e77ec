"""Running an image's ControlNets on the engine of its UNet. Their blocks are of the same kinds."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ....core.overrides import replaced
from ....core.reasons import Code, Reason
from ....runtime.accelerator import Accelerator
from ....runtime.factory import accelerator_for
from ....runtime.guards.patches import patch_on
from ....runtime.report import Report
from ....runtime.selection import EngineSelector
from ....runtime.unet.call import UNetCall
from ..private_api import CONTROLNETS, problem
from ..weights.memory import bound_network, releasing_clone
from . import obstacles
from .attention import attention_under
from .block_interceptor import block_call
from .describe_blocks import family_of, stored_alike

_RENAMED = {"x": "latent", "timesteps": "timestep", "context": "prompt"}


class ControlNets:
    def __init__(self, accelerator: Accelerator) -> None:
        self._selector, self._classes = accelerator.selector, set(map(type, accelerator.network.first_blocks))
        self._latest: dict[Any, _OnEngine | Reason] = {}
        """By model, those of the last image."""

    @contextmanager
    def image(self, conds: dict[str, list[dict[str, Any]]], frozen: object) -> Iterator[list[Report]]:
        """Stand in for the ControlNets' models until the image ends. Gives a report for each model."""
        before, self._latest, reports = self._latest, {}, []
        with ExitStack() as stack:
            for control in obstacles.controls_in(conds):
                model = getattr(control, "control_model", None)
                key = control if model is None else model
                if key not in self._latest:
                    ours = self._latest[key] = before.pop(key) if key in before else self._open(control)
                    if isinstance(ours, _OnEngine):
                        ours.frozen = frozen
                        stack.enter_context(ours.accelerator.image())
                    reports.append(Report(remarks=[ours]) if isinstance(ours, Reason) else ours.accelerator.report)
                if isinstance(ours := self._latest[key], _OnEngine) and self._takes(control):
                    stack.enter_context(replaced(control, control_model=ours, control_model_wrapped=ours.patcher))
            for unused in before.values():
                if isinstance(unused, _OnEngine):
                    unused.accelerator.network.release()
            self._latest = {key: ours for key, ours in self._latest.items() if isinstance(ours, _OnEngine)}
            yield reports

    def _open(self, control: Any) -> "_OnEngine | Reason":
        if cause := problem(CONTROLNETS):
            return cause
        if not self._takes(control):
            return Code.OTHER_CONTROLNET(type(control).__name__)
        if not stored_alike(control.control_model_wrapped, self._selector.target):
            return Code.CONTROLNET_FORMAT()  # A build with its calls would fail, and leave the model without an engine.
        return _OnEngine(releasing_clone(control.control_model_wrapped), self._selector)

    def _takes(self, control: Any) -> bool:
        from comfy.cldm.cldm import ControlNet as Model
        from comfy.controlnet import ControlNet

        if family := family_of(self._selector.target.architecture):
            own = type(control).__module__ == ControlNet.__module__ and hasattr(control, "control_model_wrapped")
            return own and not self._classes.isdisjoint(map(type, family.find_blocks(control.control_model).values()))
        return type(control) is ControlNet and type(control.control_model) is Model


class _OnEngine:
    """Takes the place of the model in ComfyUI's `ControlNet`."""

    def __init__(self, patcher: Any, selector: EngineSelector) -> None:
        self.patcher, self.accelerator = (
            patcher,
            accelerator_for(bound_network(patcher, patcher.model, selector), selector),
        )
        self.frozen: object = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.patcher.model, name)

    def __call__(self, **arguments: Any) -> Any:
        network = self.patcher.model
        original = functools.partial(network, **arguments)
        inputs = {_RENAMED.get(name, name): value for name, value in arguments.items()}
        accelerator, weights, attention = self.accelerator, self.patcher.patches_uuid, attention_under({})
        if accelerator.network.family.traced:
            call = block_call(accelerator, arguments | inputs, original, weights)
            return accelerator.in_pytorch(original, call) if isinstance(call, Reason) else accelerator.run(call)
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
