"""The compiler's passes, in order. Each changes an `fx.GraphModule` in place, and has a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import fx

from ...backends import INDUCTOR, INDUCTOR_FP8, INDUCTOR_INT8
from .cancel_permutes import cancel_permutes
from .forward_slice_writes import forward_slice_writes
from .fuse_attention_inputs import fuse_attention_inputs
from .fuse_epilogues import fuse_epilogues
from .fuse_gelu import fuse_gelu
from .fuse_group_norm import fuse_group_norm
from .fuse_residual import fuse_residual
from .fuse_upsample import fuse_upsample
from .ignore_strides import ignore_strides
from .merge_segments import merge_segments
from .slice_splits import slice_splits
from .split_float32_inputs import split_float32_inputs
from .store_tables import store_tables
from .use_fp8_kernels import use_fp8_kernels
from .use_int8_kernels import use_int8_kernels


@dataclass(frozen=True)
class Pass:
    run: Callable[[fx.GraphModule], None]
    tactics: tuple[str | None, ...] = (None,)
    """None is the whole block, before it is split. A tactic gets its part with each product written out in ATen."""


PASSES = (
    Pass(slice_splits),
    Pass(forward_slice_writes),
    Pass(ignore_strides),
    Pass(merge_segments),
    Pass(fuse_attention_inputs),
    Pass(cancel_permutes),
    Pass(fuse_group_norm),
    Pass(fuse_upsample),
    Pass(fuse_residual),
    Pass(split_float32_inputs, (INDUCTOR,)),
    Pass(fuse_gelu, (INDUCTOR, INDUCTOR_INT8, INDUCTOR_FP8)),
    Pass(store_tables, (INDUCTOR, INDUCTOR_INT8, INDUCTOR_FP8)),
    Pass(use_int8_kernels, (INDUCTOR_INT8,)),
    Pass(use_fp8_kernels, (INDUCTOR_FP8,)),
    Pass(fuse_epilogues, (INDUCTOR_INT8, INDUCTOR_FP8)),
)


def run_passes(module: fx.GraphModule, tactic: str | None = None) -> None:
    for each in PASSES:
        if tactic in each.tactics:
            each.run(module)
            module.graph.eliminate_dead_code()
    module.recompile()
