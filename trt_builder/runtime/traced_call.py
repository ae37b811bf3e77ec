"""One call of a traced block. What is not known to be pure runs once, however often the block is computed."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.host import Host
from ..models.transformer.arguments import Leaves, Options, Signature, join, named_in, options_in
from ..models.transformer.program import FUNCTION, LAYER, OBJECT
from ..models.transformer.taps import Tap, tapped, with_entries
from ..store.manifest import Example, Returned
from .guards.bytecode import BytecodeScanner, scanner_for

Place = tuple[str, int]
"""A call-out's target, and how often that was called before."""
Samples = dict[Place, list[Tensor]]

_SAMPLE_SIZE = 1 << 16
_MASKED = 1e4


def code_of(classes: frozenset[type], host: Host) -> BytecodeScanner:
    """All that a trace of such layers follows."""
    own = frozenset(kind for kind in classes if kind.__module__.partition(".")[0] in host.packages)
    return scanner_for(own, host.package, host.attention_names)


class TracedCall:
    def __init__(
        self,
        forward: Callable[..., Any],
        block: nn.Module,
        args: Any,
        kwargs: Any,
        words: Collection[str],
        packages: tuple[str, ...],
    ) -> None:
        """`forward` is the family's. Of the call's options, those count that have one of `words` as their name."""
        self._code, self.block, self._given, self._packages = forward, block, (args, kwargs), packages
        self.options = options = options_in(args, kwargs)
        named = named_in(options or {}, words)
        self.leaves = Leaves(packages, [], lambda table: (0, named) if table is options else None)
        self.signature, self.sizes = self.leaves.split((args, kwargs)), self.leaves.sizes
        self._callables = [at for at, each in enumerate(self.leaves.objects) if callable(each)]
        self._results: dict[Place, tuple[Signature, Leaves]] = {}
        self._copies: dict[int, Options] = {}
        self.call_outs_write = False
        """Into what they are given, as seen where samples were taken. Later passes do not repeat that."""

    @property
    def has_callables(self) -> bool:
        return bool(self._callables)

    def example(self, kind: str, layers: tuple[str, ...]) -> Example:
        """With what has been returned so far."""
        results = [(target, *each) for (target, _), each in self._results.items() if not target.startswith(FUNCTION)]
        returned = tuple(Returned(target, json.dumps(signature), leaves.sizes) for target, signature, leaves in results)
        return Example(kind, layers, json.dumps(self.signature), self.sizes, returned)

    def run_host(self, targets: Iterable[str] = (), samples: Samples | None = None) -> Any:
        """The host's own code, on the real arguments. What `targets` and callable arguments give is kept."""
        targets = {*targets, *(target for target, _ in self._results)}
        return self._forward(self.block, targets, self.tap(samples, Tensor.clone))

    def run_replica(self, replica: nn.Module, tensors: Sequence[Tensor], options: Options, samples: Samples) -> Any:
        """In float32, with other tensors and some other options, once the host has run."""
        targets = {target for target, _ in self._results}
        widened = self.tap(samples, lambda x: x.float().clone() if x.is_floating_point() else x.clone())
        return self._forward(replica, targets, widened, tensors, options)

    def tap(self, samples: Samples | None = None, copy: Callable[[Tensor], Tensor] = lambda x: x) -> Tap:
        """For one pass through the block. `samples` gets some values of what each call-out is given."""
        counts: Counter[str] = Counter()
        running: list[Place] = []

        def call(target: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if running:
                return function(*args, **kwargs)
            place = target, counts[target]
            counts[target] += 1
            if samples is not None:
                samples[place] = self._sample(args, kwargs)
            if place in self._results:
                signature, leaves = self._results[place]
                return join(signature, list(map(copy, leaves.tensors)), leaves.numbers, leaves.objects.__getitem__)
            running.append(place)
            try:
                result = function(*args, **kwargs)
            finally:
                running.clear()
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
        """What the block hands on."""
        return join(signature, tensors, numbers, self.leaves.objects.__getitem__, self._table)

    def function_of(self, target: str) -> Callable[..., Any]:
        """For a layer or an object."""
        kind, _, name = target.partition(" ")
        return self.block.get_submodule(name) if kind == LAYER else self.leaves.objects[int(name)]

    def _table(self, copy: int, changes: Options) -> Options:
        assert self.options is not None
        if not copy:
            return self.options | changes if changes else self.options
        table = self._copies.setdefault(copy, dict(self.options))
        table.update(changes)
        return table

    def _forward(
        self,
        block: nn.Module,
        targets: Iterable[str],
        tap: Tap,
        tensors: Sequence[Tensor] | None = None,
        changes: Options | None = None,
    ) -> Any:
        (args, kwargs), entries = self._given, dict(changes or {})
        if self._callables or tensors is not None:
            objects = list(self.leaves.objects)
            for at in self._callables:
                objects[at] = _Tapped(objects[at], functools.partial(tap, f"{OBJECT} {at}", objects[at]))

            def options(copy: int, named: Options) -> Options:
                assert self.options is not None
                for key, value in named.items() if self._callables else ():
                    entries[key] = self.options[key] | value if type(value) is dict else value
                return self.options

            given = self.leaves.tensors if tensors is None else tensors
            args, kwargs = join(self.signature, given, self.leaves.numbers, objects.__getitem__, options)
        with tapped(block, targets, tap), with_entries({} if self.options is None else self.options, entries):
            return self._code(block, *args, **kwargs)

    def _sample(self, args: Any, kwargs: Any) -> list[Tensor]:
        names = (self.options or {}).keys()
        leaves = Leaves(self._packages, [], lambda table: (0, {}) if names and table.keys() >= names else None)
        leaves.split((args, kwargs))
        values = (each.flatten() for each in leaves.tensors if each.is_floating_point())
        return [x[:: len(x) // _SAMPLE_SIZE | 1].float().clamp(-_MASKED, _MASKED) for x in values]


class _Tapped:
    """To the block it is the object itself, but for being called."""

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
