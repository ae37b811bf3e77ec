"""One call of a traced block. What is not known to be pure runs once, however often the block is computed."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.host import Host
from ...core.overrides import with_entries
from ...graph.call_outs import FUNCTION, OBJECT, OPERATOR, Hook, function_of, hooked
from ...graph.options import ATTENTION_OPTION, Options, entries_read, every_option, options_in
from ...graph.signature import Leaves, Signature, filled, join, member_of
from ...models.settings import Settings
from ...models.traced import TracedFamily
from ...store.manifest import Example, Returned
from ..guards.code import as_attention, unrecorded
from .patches import inner_forward

Place = tuple[str, int]
"""A call-out's target, and how often that was called before."""
Samples = dict[Place, list[Tensor]]

ATTENDED = "attended"
"""In place of a target: all attentions that are no patches."""
_SAMPLE_SIZE = 1 << 16
_MASKED = 1e4


def leaves_of(block: nn.Module, args: Any, kwargs: Any, names: Collection[str], packages: tuple[str, ...]) -> Leaves:
    """Return what splits a block's call. Of its options, only those count that a trace has read by these `names`."""
    options = options_in(args, kwargs)
    read = entries_read(options, names) if options else {}
    return Leaves(packages, [], lambda table: (0, read) if table is options else None, type(block).__module__)


class TracedCall:
    def __init__(
        self,
        family: TracedFamily,
        host: Host,
        block: nn.Module,
        args: Any,
        kwargs: Any,
        names: Collection[str] | None,
    ) -> None:
        """`names` are as for `leaves_of`. Without any, all options count that the family's blocks may read."""
        self._as_called, kwargs = (args, kwargs), host.equivalent_keywords(kwargs)
        self._code, self.block, self._given, self._packages = family.forward, block, (args, kwargs), host.packages
        self._inner_forward = functools.partial(inner_forward, host=host)
        self.options = options_in(args, kwargs)
        names = every_option(family.idle_options) if names is None else names
        self._names, self.leaves = names, leaves_of(block, args, kwargs, names, host.packages)
        self.signature, self.sizes = self.leaves.split((args, kwargs)), self.leaves.sizes
        self._callables = [at for at, each in enumerate(self.leaves.objects) if callable(each)]
        self._results: dict[Place, tuple[Signature, Leaves]] = {}
        self._copies: dict[int, Options] = {}
        self._in_a_call_out = False
        self.call_outs_write = False
        """Into what they are given, as seen where samples were taken. Later passes do not repeat that."""

    @property
    def has_patches(self) -> bool:
        """Whether the block is handed a function, other than the one that its attention would call."""
        attention = (self.options or {}).get(ATTENTION_OPTION)
        return any(self.leaves.objects[at] is not attention for at in self._callables)

    def example(
        self, kind: str, settings: Settings, layers: tuple[str, ...] = (), patches: tuple[str, ...] = ()
    ) -> Example:
        """Describe the call, with what its patches have returned so far."""
        results = (
            (target, *each)
            for (target, _), each in self._results.items()
            if not target.startswith((FUNCTION, OPERATOR))
        )
        returned = tuple(Returned(target, json.dumps(signature), leaves.sizes) for target, signature, leaves in results)
        return Example(
            kind, layers, json.dumps(self.signature), self.sizes, returned, tuple(settings.items()), patches=patches
        )

    def run_host(self, targets: Iterable[str] = (), samples: Samples | None = None, attentions: Any = ()) -> Any:
        """Run the host's own code on the real arguments. What `targets` and callable arguments give is kept.

        `samples` gets some values of what those are given, and of what the functions in `attentions` are.
        """
        is_changed = self._as_called[1] is not self._given[1]
        if is_changed and samples is None and not (targets or self._results or self.has_patches):
            return self._code(self.block, *self._as_called[0], **self._as_called[1])
        hook = self.hook(samples, (lambda x: x) if samples is None else Tensor.clone)
        return self._forward(self.block, targets, hook, self._sampling(attentions, samples))

    def run_replica(
        self, replica: nn.Module, tensors: Sequence[Tensor], options: Options, samples: Samples, attentions: Any
    ) -> Any:
        """Run the block in float32, with other tensors and some other options, once the host has run."""
        widened = self.hook(samples, lambda x: x.float().clone() if x.is_floating_point() else x.clone())
        return self._forward(replica, (), widened, self._sampling(attentions, samples), tensors, options)

    def shortened(self, sizes: Sequence[int]) -> tuple[Any, Any]:
        """Return copies of the arguments and keywords, cut down to other `Leaves.sizes`."""
        whole, options = iter(self.leaves.tensors), self.options or {}
        cut = filled(self.signature, sizes, lambda shape, dtype: next(whole)[tuple(map(slice, shape))].clone())
        return join(self.signature, *cut, self._object, lambda copy, read: options)

    def hook(self, samples: Samples | None = None, copy: Callable[[Tensor], Tensor] = lambda x: x) -> Hook:
        """Return a hook for one pass through the block. `samples` gets some values of what each call-out is given."""
        counts: Counter[str] = Counter()

        def call(target: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._in_a_call_out:
                return function(*args, **kwargs)
            place = target, counts[target]
            counts[target] += 1
            if samples is not None:
                samples[place] = self._sample(args, kwargs)
            if place in self._results:
                signature, leaves = self._results[place]
                return join(signature, list(map(copy, leaves.tensors)), leaves.numbers, leaves.objects.__getitem__)
            self._in_a_call_out = True
            try:
                result = unrecorded(function, *args, **kwargs)
            finally:
                self._in_a_call_out = False
            if samples is not None:
                self.call_outs_write |= not all(map(torch.equal, samples[place], self._sample(args, kwargs)))
            _, leaves = self._results[place] = self.split(result)
            leaves.tensors[:] = map(copy, leaves.tensors)
            return result

        return call

    def split(self, result: Any) -> tuple[Signature, Leaves]:
        leaves = Leaves(self._packages, self.leaves.objects)
        return leaves.split(result), leaves

    def join(self, signature: Signature, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Any:
        """Return what the block hands on."""
        return join(signature, tensors, numbers, self._object, self._table)

    def function_of(self, target: str) -> Callable[..., Any]:
        kind, _, name = target.partition(" ")
        if kind == OBJECT:
            return self.leaves.objects[int(name)]
        return function_of(self.block, target, self._inner_forward)

    def _object(self, name: int | str) -> Any:
        return self.leaves.objects[name] if isinstance(name, int) else member_of(self.block, name)

    def _table(self, copy: int, changes: Options) -> Options:
        assert self.options is not None
        if not copy:
            return self.options | changes if changes else self.options
        table = self._copies.setdefault(copy, dict(self.options))
        table.update(changes)
        return table

    def _sampling(self, attentions: Iterable[str], samples: Samples | None) -> AbstractContextManager[None]:
        def attend(target: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if samples is not None and not self._in_a_call_out:
                note_attention(samples, self._sample(args, kwargs))
            return as_attention(function, *args, **kwargs)

        return hooked(self.block, attentions, attend)

    def _forward(
        self,
        block: nn.Module,
        targets: Iterable[str],
        hook: Hook,
        sampling: AbstractContextManager[None],
        tensors: Sequence[Tensor] | None = None,
        changes: Options | None = None,
    ) -> Any:
        given, leaves, options = self._given, self.leaves, {} if self.options is None else self.options
        objects = [*leaves.objects]
        for at in self._callables:
            objects[at] = _Hooked(objects[at], functools.partial(hook, f"{OBJECT} {at}", objects[at]))
        others = {id(leaves.objects[at]): objects[at] for at in self._callables}
        entries = (
            {key: leaves.replaced(options[key], others) for key in entries_read(options, self._names)} if others else {}
        )
        if tensors is not None:
            given = join(self.signature, tensors, leaves.numbers, objects.__getitem__, lambda copy, read: options)
        elif others:
            given = leaves.replaced(given, others)
        entries = {key: value for key, value in entries.items() if value is not options[key]} | (changes or {})
        targets = {*targets, *(target for target, _ in self._results)}
        with sampling, hooked(block, targets, hook, self._inner_forward), with_entries(options, entries):
            return self._code(block, *given[0], **given[1])

    def _sample(self, args: Any, kwargs: Any) -> list[Tensor]:
        names = (self.options or {}).keys()
        leaves = Leaves(self._packages, [], lambda table: (0, {}) if names and table.keys() >= names else None)
        leaves.split((args, kwargs))
        return samples_of(leaves.tensors)


def samples_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    values = (each.flatten() for each in tensors if each.is_floating_point())
    return [x[:: len(x) // _SAMPLE_SIZE | 1].float().clamp(-_MASKED, _MASKED) for x in values]


def note_attention(samples: Samples, operands: list[Tensor]) -> None:
    """Add the samples of the next attention's queries, keys and values."""
    samples[ATTENDED, sum(target == ATTENDED for target, _ in samples)] = operands[:3]


class _Hooked:
    """A callable argument whose calls go through a hook. In all else, the block finds the object itself."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        vars(self).update(_real=real, _call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)
