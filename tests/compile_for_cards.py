"""Prints the shared memory that each INT8 kernel takes, by compute capability. It needs no card."""

import json
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

sys.path.insert(0, str(Path(__file__).parents[1]))
from trt_builder.kernels import int8


def shared_memory(kernel, types, settings, card):
    options = {name: settings.pop(name) for name in list(settings) if name.startswith("num_")}
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(settings)], strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind.startswith("*")}
    source = ASTSource(kernel, signature, settings, aligned)
    return triton.compile(source, GPUTarget("cuda", card, 32), options).metadata.shared


def sizes_on(card):
    for width, group in ((3072, 1), (320, 64), (8960, 256)):
        settings = int8.row_settings(width, group)
        yield f"rows of {width}", shared_memory(int8._quantize, ["*bf16", "*i8", "*fp32"], settings, card)
    for tile in (int8.FEW_ROWS, int8.USUAL):
        types, settings = (
            ["*i8", "*fp32", "*i8", "*fp32", "*bf16", "*bf16", "i32"],
            int8.product_settings(512, 768, True, tile),
        )
        yield str(tile), shared_memory(int8._product, types, settings, card)


print(json.dumps({card: dict(sizes_on(card)) for card in (86, 89, 120)}))
