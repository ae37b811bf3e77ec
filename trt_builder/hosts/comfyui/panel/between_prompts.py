"""Running work on the thread that runs ComfyUI's prompts, so that none runs beside it, and no cached result is lost."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ....core.overrides import replaced
from .. import running
from ..private_api import MEASURING, require
from ..weights.allocation_graph import end_node

T = TypeVar("T")
_ONE_AT_A_TIME = threading.Lock()


def between_prompts(work: Callable[[], T]) -> T:
    """Run work once the running prompt has ended, and before those that are queued."""
    require(MEASURING)
    queue, result = running.server().prompt_queue, Future[T]()

    def get(*args: Any, **kwargs: Any) -> Any:
        if not result.done():
            try:
                result.set_result(_as_a_node(work))
            except BaseException as error:  # ComfyUI's interrupt is no ordinary exception.
                result.set_exception(error if isinstance(error, Exception) else InterruptedError("It was cancelled."))
        return theirs(*args, **kwargs)

    with _ONE_AT_A_TIME:
        theirs = queue.get
        with replaced(queue, get=get):
            while not wait([result], 0.2).done:
                with queue.not_empty:  # The thread then asks for a prompt anew.
                    queue.not_empty.notify()
    return result.result()


def _as_a_node(work: Callable[[], T]) -> T:
    from comfy import model_management

    model_management.interrupt_current_processing(False)
    try:
        return work()
    finally:
        end_node()
