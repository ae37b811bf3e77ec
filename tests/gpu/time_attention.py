"""Prints the ms of each attention tactic at MiniMax H3's two sizes, from the norm to the result. It needs a card.

With DISABLE_MMA_V3=1, our kernels take the instructions and the tiles of a GeForce card.
"""

import os
import sys
from pathlib import Path

import comfy_kitchen
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[2]))
from trt_builder.backends.attention import lossy, sdpa
from trt_builder.backends.attention.inputs import finished
from trt_builder.backends.tactic import SPARSE
from trt_builder.bench.meters import measuring
from trt_builder.cuda.timing import Timer, race
from trt_builder.kernels.attention import softmax
from trt_builder.kernels.attention.operands import Operand, Operands
from trt_builder.weights.formats import Kitchen
from trt_builder.weights.seeded import seeded_tensor

CARD, HEADS, Kitchen.code = torch.device("cuda"), 56, comfy_kitchen
if AS_GEFORCE := os.environ.get("DISABLE_MMA_V3"):
    softmax.shared_memory = lambda device: 100 << 10


def operands(tokens):
    shapes = (1, tokens, 3, HEADS, 128), (1, 128), (1, tokens, 1, 48, 2, 2)
    x, weight, table = (seeded_tensor(shape, torch.bfloat16, CARD) for shape in shapes)
    q, k = (Operand(x[:, :, at], 1e-5, None, 1 + 0.1 * weight, F.normalize(table, dim=-1), True) for at in range(2))
    return Operands(q, k, x[:, :, 2])


def attend(tactic, given):
    if tactic.approximate:
        return tactic.attend_to(given, lossy.USUAL_SPARSITIES[0] if tactic.method == SPARSE else None)
    return tactic.attend(*(x.flatten(2) for x in (finished(given.q), finished(given.k), given.v)), HEADS)


tactics = [x for x in (*sdpa.TACTICS[:2], *lossy.TACTICS) if not AS_GEFORCE or x.name.startswith("triton")]
sizes = [operands(tokens) for tokens in (16_100, 39_400)]
for tactic in tactics:
    attend(tactic, sizes[0])
with measuring("the attentions"):
    for tactic in tactics:
        turns = (lambda x=tactic, given=given: attend(x, given) for given in sizes)
        times = (race([Timer([turn], CARD, in_a_graph=False)])[0][0] for turn in turns)
        print(tactic.name, *(f"{ms:.1f}" for ms in times))
