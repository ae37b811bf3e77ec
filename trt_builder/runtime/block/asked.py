"""What is asked of a block's attentions in one call: by a flag, a node, the model's file or our precision."""

from typing import Any

from torch import Tensor

from ...backends.tactic import EXACT
from ...core.open_sizes import evaluate
from ...graph.block import BlockGraph
from ...graph.call_outs import CallOut
from ...weights.formats import INT8
from ..dispatch import Dispatch
from ..network import EngineInUse
from .attention import Attention
from .binding import TracedBinding
from .call import TracedCall


class AskedAttention:
    def __init__(self, binding: TracedBinding, call: TracedCall, graph: BlockGraph, using: EngineInUse) -> None:
        self._block, self._call, self._graph, self._using = binding.replica, call, graph, using
        prefers, self._options = using.network.host.preferred_attention, call.options or {}
        found = ((path, prefers(layer, self._options)) for path, layer in binding.preferring(graph))
        self.preferred: dict[str, Any] = {path: chosen for path, chosen in found if chosen}
        """The attentions that the model's file has chosen and that no node overrides, by their layers' paths."""
        self.was_lossy = False
        """Whether the host's own code, in place of an attention that has run, would have rounded or skipped keys."""

    def attend(self, dispatch: Dispatch, out: CallOut, attention: Attention) -> Tensor | None:
        """Attend by a tactic. If none computes what is asked for, the host's function gets the block's arguments."""
        using, verdicts = self._using, self._using.network.lasting_checks
        asked: Any = self.preferred.get(out.preferred) or using.attention
        method = asked.method(self._options, attention.given) if asked else EXACT
        if method == EXACT and using.precision.name == INT8.precision and not out.precise:
            lossy = attention.by_method(dispatch, self._block, INT8.precision, verdicts)
            return attention.exactly(dispatch, self._block) if lossy is None else lossy
        if method is None or (out.precise and method == INT8.precision):
            return None
        self.was_lossy |= method != EXACT
        return attention.by_method(dispatch, self._block, method, verdicts)

    def allows_a_graph(self, is_first_call: bool) -> bool:
        """Tell whether a CUDA graph may hold the attentions. An 8-bit kernel's first call needs its values."""
        using = self._using
        asked: list[Any] = [each for each in (using.attention, *self.preferred.values()) if each]
        if is_first_call and (using.precision.name == INT8.precision or any(each.is_int8 for each in asked)):
            return False
        return all(using.can_capture(each) and (not each.is_sparse or self._stays_exact(each)) for each in asked)

    def _stays_exact(self, asked: Any) -> bool:
        """Tell whether exact tactics take all of this call's attentions. The host's would wait for the card."""
        is_attention, steps = self._using.network.host.is_attention, self._graph.steps
        if not all(out.heads and is_attention(self._call.function_of(out.target)) for out in self._graph.calls):
            return False
        symbols = self._graph.solve(self._call.sizes)
        lengths = (evaluate(step.shapes[0][-2], symbols) for step in steps if isinstance(step.what, CallOut))
        return all(asked.is_exact(self._options, tokens) for tokens in lengths)
