"""Where the calls of a network that runs block by block are caught."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ...core.errors import NotCovered
from ...cuda.torch_api import CALL_OVERRIDE
from ...runtime.accelerator import Accelerator
from ...runtime.call import Call
from .attention import own_attention
from .block_calls import shape_of
from .building import start_put_off
from .wrappers import replaced


@contextmanager
def caught(accelerator: Accelerator, weights: Hashable) -> Iterator[None]:
    network = accelerator.network.module

    def call(*args: Any, **kwargs: Any) -> Any:
        original = functools.partial(network._call_impl, *args, **kwargs)
        if len(args) != 2:
            return accelerator.in_pytorch(original, "A node calls the network in a way of its own.")
        found = block_call(accelerator, {"latent": args[0], "timestep": args[1], **kwargs}, original, weights)
        return accelerator.in_pytorch(original, found) if isinstance(found, str) else accelerator.run(found)

    if compiled := vars(network).get(CALL_OVERRIDE) is not None:
        accelerator.report.note("Something else has compiled the network.")
    with replaced(network, **({} if compiled else {CALL_OVERRIDE: call})):
        yield


def block_call(
    accelerator: Accelerator, given: dict[str, Any], original: Callable[[], Any], weights: Hashable
) -> Call | str:
    """From the network's arguments by name to the library's call, or why there is none."""
    architecture = accelerator.chooser.target.architecture
    try:
        shape = shape_of(architecture, given)
    except NotCovered as error:
        return f"Engines do not take this call: {error}."
    if start_put_off(architecture, shape):
        accelerator.chooser.next_image()
    inputs, attention = {"latent": given["latent"]}, own_attention(given.get("transformer_options", {}))
    return Call(None, inputs, weights, original=original, size=shape, attention=attention)
