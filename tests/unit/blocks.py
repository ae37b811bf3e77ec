"""Tracing small blocks in this process, and running their graphs in PyTorch."""

import functools
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from trt_builder.compiler.tracing.reads import Reads
from trt_builder.compiler.tracing.tracer import record_block, trace_block
from trt_builder.core.host import Host
from trt_builder.core.overrides import with_entries
from trt_builder.core.records import to_json
from trt_builder.graph.block import block_graph
from trt_builder.graph.part import with_weights
from trt_builder.models.replica import Storage, replica_of
from trt_builder.models.settings import settings_of
from trt_builder.models.transformers import UNKNOWN
from trt_builder.runtime.block.attention import Attention
from trt_builder.runtime.block.call import TracedCall
from trt_builder.runtime.block.patches import find_call_outs
from trt_builder.weights.seeded import seed_weights, seeded_tensor

CPU, WIDTH = torch.device("cpu"), 16


def attend(q, k, v, heads, mask=None, skip_reshape=False, enable_gqa=False, transformer_options=None):
    """These blocks' attention, which is called as the hosts' are."""
    if not skip_reshape:
        q, k, v = (each.unflatten(-1, (-1, q.shape[-1] // heads)).transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa).transpose(1, 2).flatten(2)


def marked(result, x, table, split):
    return result


def rotated(x, table, split=False):
    """These blocks' rotary embedding. The table's leading axes are those of `x`."""
    a, b = x.unflatten(-1, (2, -1) if split else (-1, 2)).unbind(axis := -2 if split else -1)
    turned = [table[..., row, 0] * a + table[..., row, 1] * b for row in range(2)]
    return marked(torch.stack(turned, axis).flatten(-2), x, table, split)


@contextmanager
def _intercepting(record, call_out, mark):
    with with_entries(globals(), {"marked": mark, "attend": functools.partial(record, f"{__name__}:attend", attend)}):
        yield


HOST = Host(
    (
        __name__,
        "test_tracer",
        "test_passes",
        "test_partition",
        "test_chunks",
        "test_trace_guards",
        "test_forged_manifests",
    ),
    intercepting=_intercepting,
)


class Block(nn.Module):
    """Its forward is `body(block, *arguments)`, and `a`, `b` and `c` are linear layers."""

    def __init__(self, body, **more):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm, self.body = nn.LayerNorm(WIDTH), body
        for name, value in more.items():
            setattr(self, name, value)
        seed_weights(self, CPU).requires_grad_(False)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def noise(*shape, seed=1):
    return seeded_tensor(shape, torch.float32, CPU, seed)


def replica(block):
    return replica_of(
        block, Storage.of(block, "float32", lambda layer: None, lambda *given: given[-1].dtype), "float32", "default"
    )


def example_of(block, *args, family=UNKNOWN, **kwargs):
    """As a host takes it: with what the block's patches give."""
    targets, call = find_call_outs(block, HOST, {}), TracedCall(family, HOST, block, args, kwargs, None)
    if targets or call.has_patches:
        call.run_host(targets)
    layers = tuple(each.partition(" ")[2] for each in targets if each.startswith("layer"))
    return call.example("", settings_of(block), layers, tuple(x for x in targets if not x.startswith("layer")))


def _tracing(function, block, args, kwargs, family, *more):
    copy = replica(block)
    return function(
        copy, example_of(block, *args, family=family, **kwargs), family, HOST, *more, Reads(copy, HOST.packages)
    )


def recorded(block, *args, family=UNKNOWN, **kwargs):
    """The whole block's `fx.GraphModule`, before any pass."""
    return _tracing(record_block, block, args, kwargs, family).builder.module()


def traced(block, *args, family=UNKNOWN, bounded=False, **kwargs):
    """Its `BlockGraph`, by way of the text that a manifest holds."""
    return block_graph(to_json(_tracing(trace_block, block, args, kwargs, family, bounded)))


def run(graph, block, *args, family=UNKNOWN, fused=False, **kwargs):
    """The block's result by its graph, with the same writes into its arguments."""
    call = TracedCall(family, HOST, block, args, kwargs, None)
    tensors = call.leaves.tensors

    def call_out(out, given, numbers):
        args, kwargs = call.join(out.arguments, Attention(out, given).tensors() if out.heads else given, numbers)
        return call.split(call.function_of(out.target)(*args, **kwargs))

    def part(part, given):
        given, copy = [each.contiguous() for each in given], replica(block)
        with with_weights(copy, part.weights(block)):
            return part.fused(None, copy, *given) if fused else part.function(copy, *given)

    outputs, _ = graph.run([tensors[at] for at in graph.inputs], call.sizes, part, call_out)
    results = [outputs[at].clone() for at in graph.results]
    for at, output in graph.written:
        tensors[at].copy_(outputs[output])
    return call.join(graph.signature, results, [])


def operators_in(module):
    """The names of a graph's calls, without PyTorch's overloads."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes if node.op == "call_function")
    return [name.partition(".")[0] for name in names]
