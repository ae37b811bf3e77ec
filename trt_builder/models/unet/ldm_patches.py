"""A transformer block under the patches that ComfyUI and Forge pass in `transformer_options`.

Patches run in Python, between pieces that stay on plans. Under any that is not named here, the host's block runs.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.reasons import Code, Reason
from ...graph.options import ATTENTION_OPTION
from ...graph.part import Tensors
from ...weights.seeded import seeded_tensor
from .. import accuracy
from ..layers import own_forward, stand_in
from . import spatial_transformer as parts
from .run import Run

Options = dict[str, Any]

HARMLESS_OPTIONS = {
    "cond_or_uncond",
    "uuids",
    "sigmas",
    "sample_sigmas",
    "wrappers",
    "callbacks",
    "prefetch_dynamic_vbars",
    "cond_mark",
    "cond_indices",
    "uncond_indices",
    # The UNet writes these itself, and overwrites them before it reads them.
    "original_shape",
    "transformer_index",
    "activations_shape",
    "block",
    "block_index",
}
PATCH_OPTIONS = ("patches", "patches_replace")

_BETWEEN_BLOCKS = {
    "emb_patch",
    "forward_timestep_embed_patch",
    "input_block_patch",
    "input_block_patch_after_skip",
    "middle_block_after_patch",
    "output_block_patch",
}
_AROUND_SELF = {"attn1_patch", "attn1_output_patch", "middle_patch"}
_IN_BLOCKS = _AROUND_SELF | {"attn2_patch", "attn2_output_patch"}
_MODIFIERS = ("block_modifiers", "block_inner_modifiers")
_KNOWN_OPTIONS = {*HARMLESS_OPTIONS, *PATCH_OPTIONS, *_MODIFIERS, ATTENTION_OPTION}
_ACTING = _BETWEEN_BLOCKS | _IN_BLOCKS | {"attn1", "attn2"}

_FROM_CROSS = ("attn2", *parts.FEED_FORWARD.layers)
_agrees: dict[type, bool] = {}


def are_known(run: Run, options: Options) -> bool:
    return next(_unknown(options, run.can_read), None) is None


def patch_in_options(options: Options, can_read: Callable[[str], bool]) -> Reason | None:
    """Return why the host's Python must run at every step."""
    if name := next(_unknown(options, can_read), None):
        return Code.UNKNOWN_OPTION(name)
    patches = [name for key in PATCH_OPTIONS for name, each in options.get(key, {}).items() if each and name in _ACTING]
    patches += [key for key in _MODIFIERS if options.get(key)]
    return Code.PATCHES(", ".join(patches)) if patches else None


def _unknown(options: Options, can_read: Callable[[str], bool]) -> Iterator[str]:
    """Yield the unknown options and patches. One that the host's code does not name cannot act."""
    patches = {name for key in PATCH_OPTIONS for name in options.get(key, ())}
    return filter(can_read, options.keys() - _KNOWN_OPTIONS | patches - _ACTING)


def touch(run: Run, options: Options, index: int) -> bool:
    """Tell whether a known patch, or another pack's attention, acts inside the transformer's block at `index`."""
    replaced = _replacement(options, "attn1", index) or _replacement(options, "attn2", index)
    return bool(replaced) or not _IN_BLOCKS.isdisjoint(options.get("patches", ())) or not run.attends_as(options)


def patched_block(run: Run, block: Any, x: Tensor, prompt: Tensor, options: Options) -> Tensor:
    if type(block) not in _agrees:
        with suppress(NotCovered), run.weights_of(block):
            _agrees[type(block)] = _agrees_with_host(block, x, prompt)
    if not _agrees.get(type(block)):
        return own_forward(block, x, prompt, options)
    return _Patched(run, block, options).forward(x, prompt)


def _replacement(options: Options, attention: str, index: int) -> Callable[..., Tensor] | None:
    table, place = options.get("patches_replace", {}).get(attention, {}), options.get("block")
    return table.get(place and (place[0], place[1], index), table.get(place))


class _Patched:
    def __init__(self, run: Run, block: Any, options: Options) -> None:
        self._run, self._block, self._options, self._patches = run, block, options, options.get("patches", {})
        index = options.get("block_index", 0)
        self._own_self, self._own_cross = (_replacement(options, name, index) for name in ("attn1", "attn2"))
        if not run.attends_as(options):
            self._own_self = self._own_self or functools.partial(_attend_as_the_host, block.attn1, options)
            self._own_cross = self._own_cross or functools.partial(_attend_as_the_host, block.attn2, options)
        self._extra = {key: value for key, value in options.items() if key not in PATCH_OPTIONS}
        self._extra |= {"n_heads": block.n_heads, "dim_head": block.d_head}
        if hasattr(block, "attn_precision"):
            self._extra["attn_precision"] = block.attn_precision

    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        block, layer = self._block, self._block.attn2
        x, queries = self._self_attention(x)
        if queries is not None and "attn2_patch" not in self._patches:
            if not self._own_cross and "attn2_output_patch" not in self._patches:
                return self._run.piece(_from_queries, block, x, queries, prompt, layers=_FROM_CROSS)[0]
            normed, keys, values = None, prompt, prompt
        else:
            normed, keys, values = self._before("attn2_patch", block.norm2(x), prompt, prompt)
            values = keys if values is None else values
            usual = isinstance(keys, Tensor) and normed.shape == x.shape and len(keys) == len(x)
            if usual and not self._own_cross and "attn2_output_patch" not in self._patches:
                return self._run.piece(_from_normed, block, x, normed, keys, values, layers=_FROM_CROSS)[0]
        if self._own_cross:
            queries = queries if normed is None else layer.to_q(normed)
            attended = self._own_cross(queries, layer.to_k(keys), layer.to_v(values), self._extra)
            if attended.shape == x.shape and "attn2_output_patch" not in self._patches:
                return self._run.piece_of(parts.FEED_FORWARD, block, x, attended)[0]
            change = layer.to_out(attended)
        else:
            normed = block.norm2(x) if normed is None else normed
            change = layer(normed, context=keys, value=values, transformer_options=self._options)
        x = self._after("attn2_output_patch", change) + x
        return self._run.piece(_feed_forward_alone, block, x, layers=parts.FEED_FORWARD.layers)[0]

    def _self_attention(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the tokens after it, and the queries for the cross-attention where they come for free."""
        block, layer = self._block, self._block.attn1
        if _AROUND_SELF.isdisjoint(self._patches):
            if not self._own_self:
                layers = parts.BEFORE_SELF.layers + parts.BEFORE_CROSS.layers
                return self._run.piece(parts.through_self_attention, block, x, layers=layers)  # type: ignore[return-value]
            attended = self._own_self(*self._run.piece_of(parts.BEFORE_SELF, block, x), self._extra)
            if attended.shape == x.shape:
                return self._run.piece_of(parts.BEFORE_CROSS, block, x, attended)  # type: ignore[return-value]
            return layer.to_out(attended) + x, None
        normed = block.norm1(x)
        normed, keys, values = self._before("attn1_patch", normed, normed, normed)
        if self._own_self:
            keys, values = (normed, normed) if keys is None else (keys, values)
            change = layer.to_out(self._own_self(layer.to_q(normed), layer.to_k(keys), layer.to_v(values), self._extra))
        else:
            change = layer(normed, context=keys, value=values, transformer_options=self._options)
        return self._after("middle_patch", self._after("attn1_output_patch", change) + x), None

    def _before(self, name: str, *tensors: Any) -> Any:
        for patch in self._patches.get(name, ()):
            tensors = patch(*tensors, self._extra)
        return tensors

    def _after(self, name: str, tensor: Tensor) -> Tensor:
        for patch in self._patches.get(name, ()):
            tensor = patch(tensor, self._extra)
        return tensor


def _attend_as_the_host(layer: Any, options: Options, q: Tensor, k: Tensor, v: Tensor, extra: Options) -> Tensor:
    """Make the host's own call of whatever attention is set, without the projections around it."""
    bare = stand_in(layer, **dict.fromkeys(("to_q", "to_k", "to_v", "to_out"), nn.Identity()))
    return own_forward(bare, q, context=k, value=v, transformer_options=options)


def _from_queries(run: Run, block: Any, x: Tensor, queries: Tensor, prompt: Tensor) -> Tensors:
    return parts.from_cross_attention(run, block, x, queries, block.attn2.to_k(prompt), block.attn2.to_v(prompt))


def _from_normed(run: Run, block: Any, x: Tensor, normed: Tensor, keys: Tensor, values: Tensor) -> Tensors:
    layer = block.attn2
    return parts.from_cross_attention(run, block, x, layer.to_q(normed), layer.to_k(keys), layer.to_v(values))


def _feed_forward_alone(run: Run, block: Any, x: Tensor) -> Tensors:
    """Run the feed-forward part alone. It begins with the attention's last layer, which adds only its bias to zeros."""
    return run.part(parts.FEED_FORWARD, block, x - block.attn2.to_out[0].bias, torch.zeros_like(x))


def _agrees_with_host(block: Any, x: Tensor, prompt: Tensor) -> bool:
    """Tell whether our calls of patches match the host's, by trying both once with patches of our own."""
    x, prompt = (seeded_tensor((1, 8, like.shape[-1]), like.dtype, like.device) for like in (x, prompt))
    results, logs = [], []
    for forward in (functools.partial(own_forward, block), lambda *a: _Patched(Run(), block, a[2]).forward(*a[:2])):
        log: list[Any] = []
        try:
            results.append(torch.cat([forward(x, prompt, options) for options in _probes(log)]))
        except Exception:
            return False
        logs.append(log)
    return logs[0] == logs[1] and accuracy.relative_error(*results) < accuracy.LIMIT


def _probes(log: list[Any]) -> list[Options]:
    def probe(name: str, change: Callable[..., Any]) -> Callable[..., Any]:
        def patch(*arguments: Any) -> Any:
            log.append((name, [tensor.shape for tensor in arguments[:-1]], dict(arguments[-1])))
            return change(*arguments[:-1])

        return patch

    patches = {name: [probe(name, lambda q, k, v: (q * 0.8, -k, v * 2))] for name in ("attn1_patch", "attn2_patch")}
    patches |= {name: [probe(name, lambda x: x * -1.5)] for name in _IN_BLOCKS - patches.keys()}
    replace = {name: {("input", 1, 0): probe(name, lambda q, k, v: q + k - 2 * v)} for name in ("attn1", "attn2")}
    place = {"block": ("input", 1), "block_index": 0}
    return [place | {"patches": patches}, place | {"patches": patches, "patches_replace": replace}]
