"""What the timings of tactics depend on, beside the card: Triton, and the host's settings of PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..core import triton_setup
from ..core.errors import BackendUnavailable, summary
from ..cuda.torch_api import VERSION
from . import inductor

# Each is off until a host turns it on. Not TF32: it would blunt the float32 that tactics are checked against.
_SETTINGS: dict[str, Any] = dict.fromkeys(("benchmark", "deterministic"), torch.backends.cudnn)
if VERSION >= (2, 7):
    _SETTINGS["allow_fp16_accumulation"] = torch.backends.cuda.matmul


def present(on_a_card: bool) -> tuple[str, ...]:
    triton = triton_setup.in_use() if on_a_card else None
    return *(name for name, owner in _SETTINGS.items() if getattr(owner, name)), *filter(None, [triton])


def that_hold(conditions: Sequence[str], device: torch.device) -> tuple[str, ...]:
    """Return the conditions, without a Triton that is installed but launches nothing."""
    try:
        if set(conditions) - _SETTINGS.keys():
            launch_a_kernel(device)
    except BackendUnavailable:
        return tuple(name for name in conditions if name in _SETTINGS)
    return tuple(conditions)


@contextmanager
def imposed(conditions: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in _SETTINGS.keys() & set(conditions):
            stack.callback(setattr, _SETTINGS[name], name, getattr(_SETTINGS[name], name))
            setattr(_SETTINGS[name], name, True)
        yield


def launch_a_kernel(device: torch.device, through_inductor: bool = False) -> None:
    """Raise unless Triton runs a kernel. Call it in the build process, which a broken Triton may end."""
    x = torch.arange(64.0, device=device)
    try:
        from ..kernels.pointwise import add_into

        results = [add_into(x.clone(), x)]
        if through_inductor:
            plan = inductor.LoadedPlan(inductor.compile_part(lambda x: (x + x,), [x]), None, device)
            results += plan.kernel(((len(x),),))([x])
        cause = None if all(torch.equal(result, 2 * x) for result in results) else "a wrong result"
    except Exception as error:
        cause = summary(error.__cause__ or error)
    if cause:
        raise BackendUnavailable(f"Triton could not run a kernel ({cause}). {triton_setup.remedy()}")
