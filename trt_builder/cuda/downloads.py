"""Large results on their way from the card to RAM."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .torch_api import tree_map_only

_STAGED_BYTES = 16 << 20
_OUTPUT = "output_buffer"


def downloaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to RAM through pinned memory. The driver alone would fill new pages one by one."""
    in_memory = tensor.permute(order := sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not (tensor.is_cuda and device.type == "cpu" and in_memory.is_contiguous()):
        return tensor.to(device)
    result, count = torch.empty_like(tensor, device=device), _STAGED_BYTES // tensor.itemsize
    staged = torch.empty(count, dtype=tensor.dtype, pin_memory=True)
    targets, sources = (each.view(-1).split(count) for each in (result.permute(order), in_memory))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(staged[: len(source)].copy_(source))
    return result


def filled_in_the_background(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a decoder that copies chunk after chunk into an `output_buffer`, so that it computes the next meanwhile."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if type(buffer := kwargs.get(_OUTPUT)) is not Tensor or not buffer.is_cpu:
            return decode(*args, **kwargs)
        with ThreadPoolExecutor(1) as thread:
            copies = _Copies(thread)
            result = decode(*args, **kwargs | {_OUTPUT: _Destination.of(buffer, copies)})
            copies.finish()
        return tree_map_only(_Destination, lambda each: each.plain, result)

    return run


class _Copies:
    """Brings one chunk at a time to pinned memory, from where a thread takes it on."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread, self._last = thread, Future[Any]()
        self._last.set_result(None)

    def start(self, target: Tensor, source: Tensor) -> None:
        self.finish()
        staged = torch.empty(source.shape, dtype=target.dtype, pin_memory=source.is_cuda)
        staged.copy_(source, non_blocking=True)
        arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

        def take_on() -> None:
            if arrived:
                arrived.synchronize()
            with torch.inference_mode():
                target.copy_(staged)

        self._last = self._thread.submit(take_on)

    def finish(self) -> None:
        self._last.result()


class _Destination(Tensor):
    """A tensor in RAM, or a slice of one, whose `copy_` returns at once. Any other use of its values waits for that."""

    plain: Tensor
    copies: _Copies

    @classmethod
    def of(cls, plain: Tensor, copies: _Copies) -> "_Destination":
        ours = plain.as_subclass(cls)
        ours.plain, ours.copies = plain, copies
        return ours

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[_Destination] = []
        given, keywords = tree_map_only(cls, lambda x: found.append(x) or x.plain, (args, kwargs or {}))  # type: ignore[func-returns-value]
        copies, is_first = found[0].copies, bool(args) and args[0] is found[0] and not found[1:]
        if is_first and func is Tensor.copy_ and isinstance(given[1], Tensor):
            copies.start(*given[:2])
            return args[0]
        if is_first and func is Tensor.__getitem__ and _are_slices(given[1]):
            return cls.of(func(*given), copies)
        if func != Tensor.shape.__get__:  # type: ignore[attr-defined]
            copies.finish()
        return func(*given, **keywords)


def _are_slices(index: Any) -> bool:
    return all(isinstance(each, slice) or each is ... for each in (index if isinstance(index, tuple) else (index,)))
