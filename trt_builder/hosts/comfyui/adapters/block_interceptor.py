"""Where the calls of a network that runs block by block are caught."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ....core.overrides import replaced
from ....core.reasons import Code, Reason
from ....core.tree_spec import tensors_in
from ....cuda.torch_api import CALL_OVERRIDE
from ....graph.options import OPTIONS
from ....runtime.accelerator import Accelerator
from ....runtime.call import Call
from .attention import own_attention
from .block_calls import shape_of

_PREFETCH = "prefetch_dynamic_vbars"
"""With this, some models ask for each layer of a block ahead of it. A lease asks for the whole block at once."""


@contextmanager
def caught(accelerator: Accelerator, weights: Hashable, frozen: Hashable) -> Iterator[None]:
    """Meanwhile, the accelerator takes the network's calls. `frozen` is as in `UNetCall`."""
    network = accelerator.network.module

    def call(*args: Any, **kwargs: Any) -> Any:
        original = functools.partial(network._call_impl, *args, **kwargs)
        if len(args) != 2:
            return accelerator.in_pytorch(original, Code.UNUSUAL_CALL())
        if accelerator.network.ran_on_plans and _PREFETCH in (options := kwargs.get(OPTIONS, {})):
            options[_PREFETCH] = False  # The table is this call's own.
        found = block_call(accelerator, {"latent": args[0], "timestep": args[1], **kwargs}, original, weights)
        if isinstance(found, Reason):
            return accelerator.in_pytorch(original, found)
        return accelerator.run(replace(found, prompt=prompt_of(kwargs.get(OPTIONS, {}), frozen)))

    if compiled := vars(network).get(CALL_OVERRIDE) is not None:
        accelerator.report.remark(Code.COMPILED())
    with replaced(network, **({} if compiled else {CALL_OVERRIDE: call})):
        yield


def prompt_of(options: dict[str, Any], frozen: Hashable) -> Hashable:
    """See `Call.prompt`."""
    return frozen and (frozen, tuple(options.get("uuids", ())))


def block_call(
    accelerator: Accelerator, given: dict[str, Any], original: Callable[[], Any], weights: Hashable
) -> Call | Reason:
    """Return the library's call for the network's arguments by name, or why there is none."""
    latents, attention = tensors_in(given["latent"]), own_attention(given.get(OPTIONS, {}))
    if not latents:
        return Code.UNUSUAL_CALL()
    shape, place = shape_of(accelerator.selector.target.architecture, given), (latents[0].device, latents[0].dtype)
    return Call(original=original, shape=shape, device=place[0], dtype=place[1], weights=weights, attention=attention)
