"""Where the calls of a network that runs block by block are caught."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ...core.errors import NotCovered
from ...runtime.accelerator import Accelerator
from ...runtime.call import Call
from .block_calls import shape_of
from .building import start_put_off

# A module calls this, if it is set, in place of its hooks and its forward.
_ENTRY = "_compiled_call_impl"


@contextmanager
def caught(accelerator: Accelerator, patcher: Any) -> Iterator[None]:
    network = accelerator.network

    def call(*args: Any, **kwargs: Any) -> Any:
        original = functools.partial(network._call_impl, *args, **kwargs)
        if len(args) != 2:
            return accelerator.ran_in_pytorch(original(), "A node calls the network in a way of its own.")
        given = {"latent": args[0], "timestep": args[1], **kwargs}
        return run_by_block(accelerator, given, original, (patcher.patches_uuid, id(patcher.current_hooks)))

    if vars(network).get(_ENTRY) is not None:
        accelerator.report.note("Something else has compiled the network.")
        yield
        return
    vars(network)[_ENTRY] = call
    try:
        yield
    finally:
        del vars(network)[_ENTRY]


def run_by_block(
    accelerator: Accelerator, given: dict[str, Any], original: Callable[[], Any], weights: Hashable
) -> Any:
    chooser = accelerator.chooser
    try:
        shape = shape_of(chooser.architecture, given)
    except NotCovered as error:
        return accelerator.ran_in_pytorch(original(), f"Engines do not take this call: {error}.")
    if start_put_off(chooser.architecture, shape):
        chooser.next_image()
    return accelerator.run(
        Call(lambda inputs: original(), {"latent": given["latent"]}, weights, original=original, size=shape)
    )
