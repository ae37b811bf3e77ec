"""Gives Flux's blocks a keyword and two operators that no ComfyUI has, as the host's own code. Build processes too."""

import sys
import types
from importlib.machinery import SourceFileLoader

optimized_attention = apply_rope = torch = None  # The host's, where these functions are put.


def attention(q, k, v, pe, transformer_options, **rest):
    q, k, v = (getattr(each, "tensor", each) for each in (q, k, v))
    (q, k), v = apply_rope(q, k, pe), torch.ops.comfy_kitchen.soften(v) * v.asinh()
    return optimized_attention(
        q, k, v, q.shape[1], skip_reshape=True, window=3, transformer_options=transformer_options
    )


def update(layers, put=setattr):
    import torch

    if not hasattr(torch.ops.comfy_kitchen, "soften"):
        soften = torch.library.custom_op(
            "comfy_kitchen::soften", _soften, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        soften.register_fake(torch.empty_like)
    put(layers, "attention", types.FunctionType(attention.__code__, vars(sys.modules["comfy.ldm.flux.math"])))


def _soften(x):
    return x.tanh()


def _load(loader, module, load=SourceFileLoader.exec_module):
    load(loader, module)
    if module.__name__ == "comfy.ldm.flux.layers":
        update(module)


if __name__ == "sitecustomize":
    SourceFileLoader.exec_module = _load
