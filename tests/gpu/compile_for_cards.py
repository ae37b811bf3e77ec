"""Prints the shared memory of each kernel that a card of some compute capability would be given. It needs no card."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parents[2]))
from trt_builder.kernels import int8, int8_products, launch, lora, toolkit
from trt_builder.kernels.attention import dense, few_keys, neighbourhood, rope, rounding, sparse
from trt_builder.kernels.attention.operands import Operand, Operands, Sparsity

CARD, SHARED_BYTES = map(int, sys.argv[1:])
found = {}


def compile_only(kernel, grid, arguments, constants):
    shared = kernel.run(*arguments, grid=grid, warmup=True, **constants).metadata.shared
    found[kernel.__name__] = max(shared, found.get(kernel.__name__, 0))


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def unet_kernels(tools):
    x, linear, norm = empty(2, 64, 320), nn.Linear(320, 320).half(), nn.LayerNorm(320).half()
    normed = tools.layer_norm(norm, x, x, linear.bias)[1]
    tools.three([linear] * 3, normed)
    tools.gated(nn.Linear(320, 2560).half(), normed)
    tools.add_into(x, x, linear.bias)
    tools.group_norm(nn.GroupNorm(32, 320).half(), empty(2, 64, 64, 320), True, linear.bias, empty(2, 320))
    tools.upsample(empty(1, 2, 2, 320), empty(320, 3, 3, 320))


def int8_kernels():
    for width, group in ((3072, 1), (320, 64), (16384, 256)):
        int8.quantize(empty(1, width, dtype=torch.bfloat16), group)
    weight, scales = empty(512, 768, dtype=torch.int8), empty(512, dtype=torch.float32)
    with int8_products.picking(lambda shape, tiles, run: [*map(run, tiles)] and tiles[0]):
        for height in (2, 512):
            for more in ((), (empty(1 + height // 512, 512), empty(height, 512))):
                int8_products.product(weight[:height], scales[:height], weight, scales, empty(512), torch.half, *more)
        int8_products.product(weight, scales, weight, scales, None, torch.half, activation="swiglu")
        if CARD >= 89:
            weight, one = empty(512, 784, dtype=torch.float8_e4m3fn), scales[:1]
            int8_products.product(weight, one, weight, one, empty(512), weight.dtype, activation="gelu", out_scale=one)


def attention_kernels():
    for size, pairs, split in ((128, 48, True), (64, 32, False)):
        x = empty(1, 1100, 2, size, dtype=torch.bfloat16)
        rope.finish(q := Operand(x, 1e-6, None, empty(1, size), empty(1, 1100, 1, pairs, 2, 2), split))
        dense.attend(rounding.rounded(Operands(q, q, x, None if split else empty(1, 1100))))
        sparse.attend(Operands(q, q, x), Sparsity(1.3, token_aug=256 * split))


with torch.device("meta"), torch.no_grad():
    target = GPUTarget("cuda", CARD, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )
    card = SimpleNamespace(major=CARD // 10, multi_processor_count=40, shared_memory_per_multiprocessor=SHARED_BYTES)
    torch.cuda.get_device_properties, launch._launch = lambda index: card, compile_only
    unet_kernels(toolkit.Toolkit())
    for size in (40, 64, 160):
        few_keys.attend(*[empty(2, 77, 8 * size)] * 3, 8)
    neighbourhood.attend(*[empty(1, 9, 16, 16, 4, 64)] * 3, (11, 11, 11), 1.0)
    if CARD >= 89:
        unet_kernels(toolkit.Fp8Toolkit({}, lambda key, compute: compute()))
    if CARD >= 80:
        int8_kernels()
        for dtype in lora.DTYPES:
            lora.compile_for(dtype, torch.bfloat16)
        attention_kernels()
print(json.dumps(found))
