"""One of a workflow's other networks on an engine: a text encoder, a ControlNet, an upscaler, half of a VAE."""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ....core.errors import NotCovered, UnsupportedModel, is_out_of_memory, summary
from ....core.host import Architecture, Host
from ....core.profiles import USUAL_TOKENS, CallShape
from ....core.reasons import Code, Reason
from ....core.records import dtype_name, to_json
from ....core.tree_spec import tensors_in
from ....models.stages import family_for
from ....models.structure import structure_of
from ....runtime.accelerator import Accelerator
from ....runtime.block.binding import storage_of
from ....runtime.call import Call
from ....runtime.selection import EngineSelector, Preferences
from ....service.orders import Target
from .. import running
from ..private_api import LOADER, STAGES, require
from ..weights.allocation_graph import require_pauses
from ..weights.memory import bound_network, lender_for
from .attention import own_attention

log = logging.getLogger(__name__)


class Stage:
    def __init__(
        self, patcher: Any, module: nn.Module, role: str, dtype: torch.dtype, preferences: Preferences
    ) -> None:
        """`module` is the patcher's model or a part of it, and computes in `dtype`. Raises if it gets no engine."""
        host, self._model = running.host(), patcher.model
        architecture = describe_stage(patcher, module, role, dtype_name(dtype), host)
        selector = EngineSelector(Target(architecture, host, patcher.load_device, running.store()), preferences)
        self.accelerator = Accelerator(bound_network(patcher, module, selector), selector)
        self._failure: Reason | None = None
        self.accelerator.load_ahead()

    def call_of(self, work: Callable[[], Any], given: Any) -> Call:
        """Return the library's call for `work`, which runs the network on what is `given`."""
        network, first = self.accelerator.network, next(iter(tensors_in(given)), None)
        return Call(
            original=work,
            shape=CallShape(1, 0, 0, USUAL_TOKENS, extras=to_json({"input": [] if first is None else first.shape})),
            device=network.device,
            dtype=getattr(torch, network.dtype),
            weights=getattr(self._model, "current_weight_patches_uuid", None),
            attention=own_attention({}),
        )

    def run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one of the network's methods. Its CUDA graphs end with the call: the next stage needs their memory."""
        work = functools.partial(method, *args, **kwargs)
        if self._failure:
            return self.accelerator.in_pytorch(work, self._failure)
        try:
            with torch.no_grad():
                return self.accelerator.run(self.call_of(work, (args, kwargs)))
        except RuntimeError as error:  # The host's code may not take the blocks' results with their channels last.
            if is_out_of_memory(error) or not getattr(self.accelerator.network.family, "channels_last", False):
                raise
            log.debug("Falling back to PyTorch", exc_info=True)
            failure = Code.BLOCKS_SET_ASIDE(summary(error))
        finally:
            self.accelerator.network.drop_graphs()
        self.accelerator.network.release()
        result = self.accelerator.in_pytorch(work, failure)  # If this raises too, the fault lies in the call.
        self._failure = failure
        return result


def describe_stage(patcher: Any, module: nn.Module, role: str, dtype: str, host: Host) -> Architecture:
    require(LOADER)
    require(STAGES)
    require_pauses()
    from comfy.model_management import get_torch_device

    label, family = f"{type(patcher.model).__name__.strip('_')} {role}", family_for(module)
    if patcher.load_device.type != get_torch_device().type:
        raise UnsupportedModel(f"This {label} is set to run on the CPU.")
    if not (blocks := family.find_blocks(module)):
        raise UnsupportedModel(f"This {label} has no repeated blocks.")
    try:
        storage = storage_of(blocks, dtype, host, lender_for(patcher, host, patcher.load_device, dtype))
    except NotCovered as error:
        raise UnsupportedModel(f"In this {label}, {error}.") from error
    config = {"structure": structure_of(blocks, family, host.packages), "storage": storage}
    return Architecture("comfyui", family.name, label, dtype, json.loads(to_json(config)))
