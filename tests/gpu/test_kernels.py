"""Our Triton kernels against the hosts' own parts. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
from machine import DEVICE, ON_GPU
from unets import noise, unet

from trt_builder.backends.registry import TACTICS
from trt_builder.backends.triton import few_keys
from trt_builder.backends.triton_library import is_installed
from trt_builder.bench.fixtures.comfyui_unets import CONFIGS
from trt_builder.compiler.factory import factory_for
from trt_builder.compiler.shape_analysis import ShapeAnalysis
from trt_builder.core.host import Architecture
from trt_builder.core.precisions import PRECISIONS
from trt_builder.core.profiles import CallShape
from trt_builder.hosts.diffusers.describe import describe
from trt_builder.models import FAMILIES
from trt_builder.models.accuracy import in_float32, relative_error
from trt_builder.models.layers import attend
from trt_builder.runtime.unet.invariants import StepInvariantCache
from trt_builder.weights.seeded import seed_weights

pytestmark = pytest.mark.skipif(not is_installed(), reason="TRITON IS ABSENT, so our kernels were not tested.")

FP8_BLOCK_LIMIT = PRECISIONS["fp8"].block_limit
TOLERANCE = 0.003 if ON_GPU else 1e-4


def parts_of(architecture, shape):
    """Each part that has kernels, with a seeded block and inputs, at each of its shapes."""
    source, family = factory_for(architecture.host, {}), FAMILIES[architecture.family]
    network = source.network(architecture)
    uses = ShapeAnalysis(network, family, lambda call: source.call(network, architecture, call)).uses(shape)
    seed_weights(network, DEVICE).to(memory_format=torch.channels_last)
    parts = {part.name: part for part in family.parts if part.fused}
    for use in {(use.kind, use.part, use.shapes): use for use in uses if use.part in parts}.values():
        inputs = [noise(*size, seed=seed) + 1 for seed, size in enumerate(use.shapes)]
        yield parts[use.part], network.get_submodule(use.block), inputs


@pytest.fixture(params=["diffusers", "comfyui"])
def architecture(request, monkeypatch):
    own = describe(unet())
    if request.param == "diffusers":
        return own
    request.getfixturevalue("comfyui_root")
    monkeypatch.setattr("comfy.cli_args.args.cpu", True)
    return Architecture("comfyui", "ldm-unet", "SD 1", own.dtype, CONFIGS["small"] | {"model_channels": 96})


@pytest.mark.parametrize("shape", [CallShape(2, 96, 80, 77), CallShape(1, 40, 24, 77)], ids=str)
@torch.no_grad()
def test_each_part_on_our_kernels_matches_the_hosts(architecture, shape):
    seen = set()
    for part, block, inputs in parts_of(architecture, shape):
        expected, before = in_float32(part.function, block, *inputs), [tensor.clone() for tensor in inputs]
        actual = part.fused(TACTICS["triton"].toolkit({}, StepInvariantCache().from_weights), block, *inputs)
        assert max(map(relative_error, actual, expected)) < TOLERANCE, part.name
        assert all(map(torch.equal, inputs, before)), f"{part.name} wrote to its input"
        seen.add(part.name)
    assert seen == {part.name for part in FAMILIES[architecture.family].parts if part.fused}


@pytest.mark.parametrize("recent_card", [True, False])
@torch.no_grad()
def test_fp8_parts_are_within_their_limit_and_their_cost_is_counted(fp8, monkeypatch, recent_card):
    monkeypatch.setattr("trt_builder.kernels.products.suit", lambda device: recent_card)
    for part, block, inputs in parts_of(describe(unet()), CallShape(2, 64, 64, 77)):
        if part.narrowed:
            copies = {}
            actual = part.fused(TACTICS["fp8"].toolkit(copies, StepInvariantCache().from_weights), block, *inputs)
            assert 0.005 < max(map(relative_error, actual, in_float32(part.function, block, *inputs))) < FP8_BLOCK_LIMIT
            assert sum(copy.nbytes for copy in copies.values()) == part.copy_bytes(block) > 0


@pytest.mark.parametrize(("keys", "size"), [(1, 8), (77, 40), (154, 64)])
def test_attention_over_few_keys(keys, size):
    q, k, v = (noise(2, count, 2 * size, seed=seed) * 2 for seed, count in enumerate((70, keys, keys)))
    assert relative_error(few_keys(q, k, v, 2), attend(q.float(), k.float(), v.float(), 2)) < TOLERANCE
