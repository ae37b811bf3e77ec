"""Our kernels for attention, against PyTorch and against comfy-kitchen."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from machine import DEVICE, ON_GPU
from unets import noise

from trt_builder.backends.registry import TACTICS
from trt_builder.kernels.attention.operands import Operand, Operands, Sparsity
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.formats import Kitchen

rope = pytest.importorskip("trt_builder.kernels.attention.rope", reason="TRITON IS ABSENT, so no kernel was tested.")
dense, sparse, routing, rounding, softmax, neighbourhood = (
    pytest.importorskip(f"trt_builder.kernels.attention.{name}")
    for name in ("dense", "sparse", "routing", "rounding", "softmax", "neighbourhood")
)
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # Triton's interpreter has no bfloat16.


@pytest.fixture(params=[100, 228], ids=["GeForce", "Hopper"])
def either_card(request, monkeypatch):
    """Hopper's kernels copy their tiles in the background."""
    if ON_GPU and request.param << 10 > softmax.shared_memory(DEVICE):
        pytest.skip("This card has too little shared memory.")
    monkeypatch.setattr(softmax, "shared_memory", lambda device: request.param << 10)


def operand(form, batch, tokens, heads, size, seed):
    """Queries or keys as some model has them, in a slice of a wider product."""
    x = noise(batch, tokens, 2, heads, size, seed=seed).to(DTYPE)[:, :, 1]

    def table(*shape):
        angles = 3 * noise(*shape, seed=9)
        return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))

    whole = {"factors": x.float().square().mean((2, 3)).rsqrt(), "weight": 1 + 0.2 * noise(heads, size).to(DTYPE)}
    by_head = {"eps": 1e-5, "weight": 1 + 0.2 * noise(1, size).to(DTYPE)}
    forms = {
        "plain": {},
        "h3": by_head | {"table": table(1, tokens, 1, size * 3 // 8).to(DTYPE), "split": True},
        "odd": {"table": table(1, tokens, 1, 21), "split": True},
        "flux": by_head | {"table": table(batch, tokens, 1, size // 2)},
        "wan": whole | {"table": table(1, tokens, 1, size // 2)},
        "ltx": whole | {"table": table(batch, tokens, heads, size // 2).to(DTYPE), "split": True},
    }
    return Operand(x, **forms[form])


def operands(form, batch, queries, keys, heads, key_heads, size):
    v = operand("plain", batch, keys, key_heads, size, 3).x
    return Operands(operand(form, batch, queries, heads, size, 1), operand(form, batch, keys, key_heads, size, 2), v)


def exact(given):
    q, k, v = (x.float().transpose(1, 2) for x in (given.q.in_pytorch(), given.k.in_pytorch(), given.v))
    mask = given.mask if given.mask is None else given.mask[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("form", ["h3", "odd", "flux", "wan", "ltx"])
def test_norm_and_rotary_embedding_in_one_kernel(form):
    given = operand(form, 2, 5, 3, 128, 1)
    assert relative_error(rope.finish(given), given.in_pytorch()) < 1e-3
    expected = given.in_pytorch()
    assert relative_error(given.x, expected) > 0.3
    assert rope.finish(given, in_place=True) is given.x and relative_error(given.x, expected) < 1e-3


@pytest.mark.parametrize(
    "case",
    [
        ("h3", 1, 70, 1100, 2, 2, 128),
        ("wan", 2, 70, 128, 2, 2, 128),
        ("ltx", 2, 1, 131, 2, 2, 64),
        ("plain", 2, 64, 7, 4, 2, 64),
    ],
)
def test_int8_attention_at_any_length_and_with_grouped_heads(case, either_card):
    given = operands(*case)
    assert relative_error(dense.attend(rounding.rounded(given)), exact(given)) < 0.018


@pytest.mark.skipif(not ON_GPU, reason="comfy-kitchen's kernel needs a GPU.")
@pytest.mark.parametrize(
    "case", [("h3", 1, 130, 1100, 2, 2, 128), ("wan", 2, 70, 130, 4, 2, 128), ("ltx", 2, 9, 131, 2, 2, 64)]
)
def test_comfy_kitchens_kernel_takes_what_ours_have_rounded(case, monkeypatch):
    monkeypatch.setattr(Kitchen, "code", pytest.importorskip("comfy_kitchen"))
    given = operands(*case)
    assert relative_error(TACTICS["prequantised_attention"].attend_to(given), exact(given)) < 0.018


def test_an_offset_and_an_outlier_in_the_keys_cost_little():
    given = operands("plain", 1, 64, 256, 1, 1, 128)
    given.k.x[..., 5] *= 12
    given.q.x[..., 5] /= 12
    given.k.x.add_(8)
    assert relative_error(dense.attend(rounding.rounded(given)), exact(given)) < 0.025


@pytest.mark.parametrize("additive", [False, True])
def test_masked_keys_do_not_count(additive, either_card):
    given = operands("plain", 2, 20, 300, 1, 1, 64)
    mask = noise(2, 300) > 0
    mask[0, :140] = False
    given = given._replace(mask=torch.where(mask, noise(2, 300, seed=5).float(), -3e38) if additive else mask)
    assert relative_error(dense.attend(rounding.rounded(given)), exact(given)) < 0.018


@pytest.mark.parametrize("which", range(3))
def test_a_nan_reaches_the_result(which):
    given = operands("plain", 1, 20, 200, 1, 1, 64)
    (given.q.x, given.k.x, given.v)[which][0, 3, 0, 7] = torch.nan
    assert dense.attend(rounding.rounded(given))[0, 3].isnan().any()


def in_clusters(tokens, heads=2, size=128):
    """Operands whose neighbouring tokens are alike, as in a picture, and whose keys stand out here and there."""
    given = operands("plain", 1, tokens, tokens, heads, heads, size)
    shared = noise(1, tokens // 32 + 1, heads, size, seed=7).repeat_interleave(32, 1)[:, :tokens]
    given.q.x.mul_(0.4).add_(0.7 * shared)
    given.k.x.add_(0.5 * shared)
    given.k.x[:, ::37] += shared.roll(320, 1)[:, ::37]
    return given


@pytest.mark.parametrize("tokens", [50, 717])
@pytest.mark.parametrize("sparsity", [Sparsity(1.0), Sparsity(0.5, (0, 2), (1, 2))])
def test_sparse_attention_is_comfy_kitchens_reference(sparsity, tokens, monkeypatch, either_card):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.sol_attn", reason="COMFY-KITCHEN HAS NO SOL-ATTN HERE.")
    monkeypatch.setattr(sparse, "_MAX_PAIRS", 200)
    given = in_clusters(tokens)
    expected = eager.sol_attn(given.q.x, given.k.x, given.v, **asdict(sparsity))
    assert relative_error(sparse.attend(given, sparsity), expected) < 0.025
    assert tokens < 64 or relative_error(exact(given), expected) > 0.1


def test_single_keys_are_the_best_outside_the_exact_blocks_and_bring_the_result_nearer():
    given, sparsity = in_clusters(1100, heads=1), Sparsity(1.3, token_aug=64)
    routes = routing.route(rounding.rounded(given, with_means=True), sparsity)
    scores = given.k.x[0, :, 0].float() @ given.q.x[0, 320:384, 0].float().mean(0)
    in_blocks = torch.isin(
        torch.arange(1100, device=scores.device) // 64, routes.blocks[0, 0, 5, : routes.counts[0, 0, 5]]
    )
    singles = routes.singles[0, 0, 5]
    assert len(singles.unique()) == 64 and not in_blocks[singles].any()
    assert torch.isin(scores.masked_fill(in_blocks, -torch.inf).topk(64).indices, singles).sum() >= 56
    without, found = (relative_error(sparse.attend(given, each), exact(given)) for each in (Sparsity(1.3), sparsity))
    assert found < 0.7 * without


def test_with_room_for_all_keys_sparse_attention_is_exact(either_card):
    given = in_clusters(330, heads=1)
    assert relative_error(sparse.attend(given, Sparsity(4.0, token_aug=256)), exact(given)) < 0.02


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 5, 9, 6, 1, 16), (3, 7, 7)),
        ((1, 13, 5, 18, 2, 64), (11, 11, 11)),
        ((1, 1, 6, 21, 1, 32), (3, 4, 13)),
        ((1, 6, 2, 3, 1, 128), (1, 1, 1)),
    ],
)
def test_neighbourhood_attention_sees_a_whole_window_also_at_the_borders(shape, window):
    q, k, v = (noise(*shape, seed=seed).to(DTYPE) for seed in range(3))
    seen = torch.ones(1, 1, device=DEVICE)
    for side, length in zip(shape[1:4], map(min, window, shape[1:4]), strict=True):
        at = torch.arange(side, device=DEVICE)
        first = (at - length // 2).clamp(0, side - length)[:, None]
        seen = torch.kron(seen, ((first <= at) & (at < first + length)).float())
    flat = (x.flatten(1, 3).transpose(1, 2).float() for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*flat, seen.bool(), scale=0.3).transpose(1, 2).reshape(shape)
    assert relative_error(neighbourhood.attend(q, k, v, window, 0.3), expected) < 0.005
    if hasattr(Kitchen.code, "na3d"):
        assert relative_error(Kitchen.code.na3d(q, k, v, list(window), None, 0.3), expected) < 0.005


@pytest.mark.parametrize(("size", "window"), [(64, 15), (24, 3)])
def test_neighbourhood_attention_declines_what_its_tiles_cannot_hold(size, window):
    with pytest.raises(NotImplementedError):
        neighbourhood.attend(*[noise(1, 2, 2, 20, 1, size).to(DTYPE)] * 3, [window] * 3, 1.0)
