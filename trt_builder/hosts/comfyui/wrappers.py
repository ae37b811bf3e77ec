"""Going between ComfyUI and its own code, for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def innermost(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A replay would skip the wrappers that later nodes add inside its own, so this moves `wrapper` inside them."""

    def outer(executor: Any, *args: Any, **kwargs: Any) -> Any:
        ours, later = functools.partial(wrapper, executor), executor.wrappers[executor.idx + 1 :]
        run = type(executor).new_class_executor(ours, executor.class_obj, later).execute if later else ours
        return run(*args, **kwargs)

    return outer


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    state = vars(owner)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in [name for name, ours in attributes.items() if state.get(name) is ours]:
            del state[name]
            state.update({name: before[name]} if name in before else {})
