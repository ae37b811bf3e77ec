"""The tactics for 8-bit and for sparse attention. They run only where the user or the model's file has asked."""

import functools
from dataclasses import asdict
from typing import Any

from torch import Tensor

from ...graph.part import Part
from ...kernels.attention.operands import BLOCK, HEAD_SIZES, Operand, Operands, Sparsity
from ...kernels.int8_operators import triton_multiplies_int8
from ...store.manifest import Choice, Spec
from ...weights.formats import INT8, Kitchen
from ..tactic import SPARSE, Tactic
from .inputs import by_head, finished

HOSTS = {INT8.precision: "int8_attention", SPARSE: "sol_attn"}
"""The tactic that is the host's own kernel, for each method."""
USUAL_SPARSITIES = Sparsity(1.3, token_aug=256), Sparsity(1.0)
"""The defaults of ComfyUI's node, at which the tuner times, and those of a file."""
# With fewer tokens, rounding and routing take longer than they spare.
_LEAST_TOKENS = {INT8.precision: 1024, SPARSE: 8192}
_MAX_BLOCKS = 1 << 14
_PREQUANTISED = "int8_attention_from_prequantized"


def _suits(method: str, needs: str, ours: bool, spec: Spec, part: Part | None, choice: Choice, device: Any) -> bool:
    """`needs` is a function of comfy-kitchen's. `ours` says that kernels of ours run."""
    if part is not None or (needs and not hasattr(Kitchen.code, needs)):
        return False
    if not spec.traced:
        return not ours and spec.precision == method
    q, k, *_ = choice.usual
    if needs == _PREQUANTISED and len(choice.usual) > 3:  # comfy-kitchen packs masks in a way of its own.
        return False
    if ours and not (triton_multiplies_int8(device) and q[2] // choice.heads in HEAD_SIZES):
        return False
    in_16_bits = device.type == "cuda" and spec.architecture.dtype != "float32"
    return in_16_bits and q[1] > _LEAST_TOKENS[method] and (method != SPARSE or choice.usual == (q, k, k) == (k, q, q))


def _hosts_int8(given: Operands, sparsity: None = None) -> Tensor:
    q, k, v, mask = by_head(given)
    return Kitchen.code.int8_attention(q, k, v, attn_mask=mask).transpose(1, 2)


def _for_unets(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)) for x in (q, k, v))
    return _hosts_int8(Operands(Operand(q), Operand(k), v)).flatten(2)


def _rounded(given: Operands) -> Any:
    from ...kernels.attention.rounding import rounded

    return rounded(given)


def _prequantised(own: Any, sparsity: None = None) -> Tensor:
    """Attend by comfy-kitchen's kernel, to what ours have rounded."""
    tensors, size = (own.q, own.k, own.v, own.q_scales, own.k_scales, own.v_scales), own.q.shape[-1]
    if own.q.is_meta:
        return own.q
    packed = Kitchen.code.PrequantizedInt8Attention(*tensors, size, own.dtype, size**-0.5, own.tile, None)
    return Kitchen.code.int8_attention_from_prequantized(packed).transpose(1, 2)


def _our_int8(own: Any, sparsity: None = None) -> Tensor:
    from ...kernels.attention import dense

    return dense.attend(own)


def _hosts_sparse(given: Operands, sparsity: Sparsity) -> Tensor:
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(sparsity).items()}
    return Kitchen.code.sol_attn(finished(given.q), finished(given.k), given.v, **settings)


def _our_sparse(given: Operands, sparsity: Sparsity) -> Tensor:
    from ...kernels.attention import sparse

    if sparsity.topk_ratio or given.v.shape[1] > _MAX_BLOCKS * BLOCK:
        raise NotImplementedError("Our kernel chooses blocks by a threshold, among a million tokens at most.")
    return sparse.attend(given, sparsity)


def _tactic(name: str, method: str, approximate: Any, needs: str = "", **more: Any) -> Tactic:
    suits = functools.partial(_suits, method, needs, name not in HOSTS.values())
    return Tactic(name, suits, method=method, approximate=approximate, precision=INT8.precision, **more)


TACTICS = (
    _tactic(HOSTS[INT8.precision], INT8.precision, _hosts_int8, "int8_attention", attend=_for_unets),
    _tactic("prequantised_attention", INT8.precision, _prequantised, _PREQUANTISED, prepare=_rounded),
    _tactic("triton_int8_attention", INT8.precision, _our_int8, prepare=_rounded),
    _tactic(HOSTS[SPARSE], SPARSE, _hosts_sparse, "sol_attn"),
    _tactic("triton_sol_attn", SPARSE, _our_sparse),
)
