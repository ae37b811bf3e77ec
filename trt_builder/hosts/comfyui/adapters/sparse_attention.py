"""ComfyUI's sparse attention node: what it asks of each attention, so that a tactic can compute that."""

import functools
import sys
from pathlib import Path
from typing import Any

from torch.utils.weak import WeakTensorKeyDictionary

from ....graph.options import ATTENTION_OPTION, OPTIONS, Options
from ....kernels.attention.operands import Operands, Sparsity
from ..private_api import SPARSE_ATTENTION, missing

_FILE = "comfy_extras", "nodes_sparse_attention.py"
_CHUNKED = "chunked_attention_override"
# With any other, the node may compute something that we know nothing of. It then runs as another pack's code would.
_ATTRIBUTES = {"tau", "topk_ratio", "extra_tokens", "vsa", "sigma_start", "sigma_end", "min_tokens", "dense_blocks"}
_ATTRIBUTES |= {"sink_conditioning", "verbose", "installed", "pooled", "vsa_plans", "vsa_rope", "_logged"}
_IN_RAM: Any = WeakTensorKeyDictionary()
"""The sigmas of the call. Read at each attention, they would have Python wait for the card."""


def captured_by(function: Any, name: str) -> dict[str, Any]:
    """Return the variables of a closure of the node's that has this name. For any other function there are none."""
    if (code := getattr(function, "__code__", None)) is None or code.co_name != name or "patch" not in code.co_freevars:
        return {}
    found = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__), strict=True))
    is_known = _is_the_nodes(code.co_filename) and vars(found["patch"]).keys() <= _ATTRIBUTES
    return found if is_known and not missing(SPARSE_ATTENTION) else {}


@functools.cache
def _is_the_nodes(file: str) -> bool:
    return Path(file).resolve() == Path(next(iter(sys.modules["comfy"].__path__))).resolve().parent.joinpath(*_FILE)


def is_due(options: Options, tokens: int) -> bool:
    """Tell whether the node's settings make this step, this block and so many tokens sparse."""
    if (sigmas := options.get("sigmas")) is not None:
        options = options | {"sigmas": _IN_RAM.get(sigmas) or _IN_RAM.setdefault(sigmas, sigmas.tolist())}
    patch = captured_by(options[ATTENTION_OPTION], "override")["patch"]
    return patch.dense_reason(options, tokens, options.get("block_index")) is None


def sparsity_under(options: Options, given: Operands) -> Sparsity | None:
    """Return the node's settings for one attention, or None where the node leaves that dense."""
    override, (_, tokens, _, size) = options[ATTENTION_OPTION], given.q.x.shape
    patch = captured_by(override, "override")["patch"]
    if given.mask is not None or patch.vsa or override.__globals__["_ineligible"](given.q.x, given.k.x, given.v, size):
        return None
    if not is_due(options, tokens):
        return None
    keys, queries = map(tuple, patch.sinks(options, tokens))
    return Sparsity(patch.tau, keys, queries, patch.extra_tokens, patch.topk_ratio)


def without_producers(keywords: dict[str, Any]) -> dict[str, Any]:
    """See `Host.equivalent_keywords`.

    The node hands some blocks a function that also projects, norms and rotates. Without it they attend by the node's
    override, with the same method and settings. Only VSA needs its function.
    """
    options = keywords.get(OPTIONS)
    patch = captured_by(options.get(ATTENTION_OPTION), "override").get("patch") if type(options) is dict else None
    if options is None or patch is None or patch.vsa:
        return keywords
    keywords, function = dict(keywords), keywords.get("attention")
    if function is None or captured_by(function, "attention").get("patch") is patch:
        keywords.pop("attention", None)
    if captured_by(options.get(_CHUNKED), "override").get("patch") is patch:
        keywords[OPTIONS] = {key: value for key, value in options.items() if key != _CHUNKED}
    return keywords
