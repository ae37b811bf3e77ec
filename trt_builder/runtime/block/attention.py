"""One attention of a traced block, by the fastest tactic for the method that was asked for."""

import functools
import math
from collections.abc import Hashable, MutableMapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ...backends.attention.inputs import finished
from ...backends.attention.lossy import HOSTS
from ...backends.registry import TACTICS
from ...backends.tactic import EXACT, SPARSE, Method, Tactic
from ...core.reasons import Code
from ...graph.call_outs import CallOut
from ...kernels.attention.operands import Operand, Operands, Sparsity, in_rows
from ...store.manifest import ATTENTION, Choice
from ..dispatch import Dispatch
from ..guards.attention import compare

Verdicts = MutableMapping[Hashable, Any]
"""Of our lossy tactics, beside the host's kernels."""


class Attention:
    def __init__(self, out: CallOut, tensors: list[Any]) -> None:
        """`tensors` are those of its `CallOut`. An `operand` among them is taken out of its list."""
        self._out, self._is_split, self._rest = out, out.takes_split_heads, tensors[3:]
        q, k, v = (each.pop() if isinstance(each, list) else each for each in tensors[:3])
        size = (q.x.shape[2] * q.x.shape[3] if isinstance(q, Operand) else self._width(q)) // out.heads
        q, k, v = (each if isinstance(each, Operand) else Operand(self._by_token(each, size)) for each in (q, k, v))
        mask = tensors[3].reshape(-1, tensors[3].shape[-1]) if out.masked else None
        self.given = Operands(q, k, in_rows(v.x), mask)

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """As its `Choice` has them."""
        q, k, v, mask = self.given
        flat = ((*x.shape[:2], x.shape[2] * x.shape[3]) for x in (q.x, k.x, v))
        return *flat, *([] if mask is None else [tuple(mask.shape)])

    def tensors(self, for_good: bool = True) -> list[Tensor]:
        """Return what the host's function takes. Unless `for_good`, tactics still get the raw queries and keys."""
        own = self.given
        for name in "qk":  # One at a time, so that each frees its input.
            own = own._replace(**{name: Operand(finished(getattr(own, name), for_good))})  # type: ignore[arg-type]
            self.given = own if for_good else self.given
        return [
            *(x.transpose(1, 2) if self._is_split else x.flatten(2) for x in (own.q.x, own.k.x, own.v)),
            *self._rest,
        ]

    def finish(self, dispatch: Dispatch, for_good: bool = True) -> list[Tensor]:
        """Do as `tensors` does, with the kernels that the engine's build has compiled."""
        return dispatch.engine.with_own_caches((ATTENTION, id(self._out)), functools.partial(self.tensors, for_good))

    def exactly(self, dispatch: Dispatch, block: nn.Module) -> Tensor:
        self.finish(dispatch)
        q, k, v, mask = self.given
        result = dispatch.attention(block, self._out.heads, q.x.flatten(2), k.x.flatten(2), v.flatten(2), mask=mask)
        return self._as_expected(result.unflatten(2, (self._out.heads, -1)))

    def by_method(self, dispatch: Dispatch, block: nn.Module, method: Method, verdicts: Verdicts) -> Tensor | None:
        """Return the result, or None if no tactic has been timed that takes it. Those that lack a verdict get one."""
        if method == EXACT:
            return self.exactly(dispatch, block)
        choice = dispatch.engine.choice(dispatch.kinds[block], ATTENTION, self.shapes)
        sparsity, name = (method, SPARSE) if isinstance(method, Sparsity) else (None, method)
        for tactic in _by_speed(choice, name) if choice else ():
            if tactic.approximate is None:
                return self.exactly(dispatch, block)
            with suppress(NotImplementedError):
                key = tactic.name, id(self._out), sparsity and sparsity.token_aug
                work = functools.partial(self._approximate, dispatch, tactic, choice, sparsity, verdicts)
                if (result := dispatch.engine.with_own_caches(key, work)) is not None:
                    dispatch.tally.runs[tactic.name] += 1
                    dispatch.tally.ms[tactic.name] += choice.timings[tactic.name]  # type: ignore[union-attr]
                    return self._as_expected(result)
        return None

    def _approximate(
        self, dispatch: Dispatch, tactic: Any, choice: Any, sparsity: Sparsity | None, verdicts: Verdicts
    ) -> Tensor | None:
        """Run a lossy tactic. One of ours is compared with the host's at its first call, and may give way for good."""
        hosts: Any = TACTICS[HOSTS[tactic.method]]
        key = tactic.name, choice.kind, choice.high, sparsity and (sparsity.tau, sparsity.token_aug)
        if tactic is hosts or (key in verdicts and verdicts[key].passed):
            prepared = tactic.prepare(self.given)
            if prepared is not self.given:  # Such a tactic takes any call, so no other will need these.
                del self.given
            return tactic.approximate(prepared, sparsity)
        if key not in verdicts and not dispatch.is_graphed:
            result, theirs = tactic.attend_to(self.given, sparsity), lambda some: hosts.attend_to(some, sparsity)
            verdict = compare(result, self.given, theirs if hosts.name in choice.timings else None)
            if math.isfinite(verdict.limit):  # Else the inputs are not.
                verdicts[key] = verdict
            if verdict.passed:
                return result
        if key in verdicts:
            dispatch.tally.remarks.add(Code.ATTENTION_GAVE_WAY(tactic.name, verdicts[key].reason))
        return None

    def _width(self, x: Tensor) -> int:
        return x.shape[1] * x.shape[3] if self._is_split else x.shape[2]

    def _by_token(self, x: Tensor, size: int) -> Tensor:
        return in_rows(x.transpose(1, 2) if self._is_split else x.unflatten(2, (-1, size)))

    def _as_expected(self, result: Tensor) -> Tensor:
        return result.transpose(1, 2) if self._out.split_result else result.flatten(2)


def _by_speed(choice: Choice, method: str) -> list[Tactic]:
    """Return the timed tactics of a method. The tuned exact one competes with those in 8 bits."""
    timed = [name for name in choice.timings if name in TACTICS and TACTICS[name].method == method]
    timed += [choice.tactic] if timed and method != SPARSE else []
    return [TACTICS[name] for name in sorted(timed, key=lambda name: choice.timings.get(name, math.inf))]
