"""Each of the kernels behind PyTorch's `scaled_dot_product_attention`."""

import functools

from torch import Tensor

from ...cuda.torch_api import attention_kernels
from ...models.layers import attend
from ..tactic import Tactic

_KERNELS = ("cudnn", "flash", "efficient")


def _attend(kernels: list[str], q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    if not q.is_cuda:
        return attend(q, k, v, heads, mask)
    with attention_kernels(*kernels):
        return attend(q, k, v, heads, mask)


first_that_accepts = functools.partial(_attend, [*_KERNELS, "math"])
for_changing_lengths = functools.partial(_attend, ["flash", "cudnn", "efficient", "math"])
"""cuDNN would make a plan for each."""
TACTICS = tuple(
    Tactic(
        name,
        lambda spec, part, choice, device: part is None,
        attend=functools.partial(_attend, [name]),
        prepares_each_shape=name == "cudnn",
    )
    for name in _KERNELS
)
