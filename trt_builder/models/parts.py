"""The pieces that a block is run in."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Tensors = tuple[Tensor, ...]
Piece = Callable[..., Tensors]
ATTENTION_OPTION = "optimized_attention_override"


@dataclass(frozen=True)
class Part:
    """A pure function of a block's layers and some tensors. One plan computes one part.

    Inputs and outputs are contiguous with channels last. Every axis but the last may vary from call to call.
    """

    name: str
    function: Callable[..., Tensors]
    """(block, *tensors) to outputs."""
    layers: tuple[str, ...]
    """The layers whose parameters it reads. A block may lack some of them."""
    fused: Callable[..., Tensors] | None = None
    """(toolkit, block, *tensors) to the same outputs, on our own kernels."""
    narrowed: tuple[str, ...] = ()
    """The layers whose products `fused` computes in 8 bits, given a toolkit for that."""
    batched: int | None = None
    """How many of the inputs have the batch as their first axis, if not all."""
    dtypes: tuple[str | None, ...] = ()
    """Of the first inputs, where that is not the model's."""
    any_shape: bool = True
    """Else it is traced anew for each plan, and only the axes that this plan varies are left open."""

    def dtypes_of(self, count: int, usual: torch.dtype) -> list[torch.dtype]:
        return [getattr(torch, name) if name else usual for name in self.dtypes] + [usual] * (count - len(self.dtypes))

    def alone(self, run: "Run", block: nn.Module, *inputs: Tensor) -> Tensors:
        """Run the piece that is this part and nothing else."""
        return run.piece(self._piece, block, *inputs, layers=self.layers)

    def _piece(self, run: "Run", block: nn.Module, *inputs: Tensor) -> Tensors:
        return run.part(self, block, *inputs)

    def slice(self, inputs: Sequence[Tensor], start: int, count: int) -> list[Tensor]:
        sliced = [tensor[start : start + count] for tensor in inputs[: self.batched]]
        return [*sliced, *inputs[len(sliced) :]]

    def weights(self, block: nn.Module) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for path in self.layers:
            if (layer := layer_at(block, path)) is not None:
                weights.update(layer.named_parameters(path))
        # Hosts do not all register a layer's weight before its bias.
        return dict(sorted(weights.items()))

    def operands(self, block: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All that a plan reads, in order: the inputs, then views of the block's own weights."""
        weights = self.weights(block).values()
        return [*inputs, *(nhwc(weight) if weight.ndim == 4 else weight for weight in weights)]

    def operand_shapes(self, block: nn.Module, shapes: Sequence[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
        return (*shapes, *(tuple(weight.shape) for weight in self.operands(block, ())))

    def copy_bytes(self, block: nn.Module) -> int:
        """Of the 8-bit copies of the `narrowed` layers."""
        weights = self.weights(block).items()
        return sum(weight.numel() for name, weight in weights if name.startswith(self.narrowed) and weight.ndim > 1)


class WeightFree(nn.Module):
    """A part as a function of its operands. It owns no parameter, so none can end up in a plan."""

    def __init__(self, part: Part, block: nn.Module, decode: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        """`decode(operand, the block's own weight)` gives the weight to compute with."""
        super().__init__()
        self.names = list(part.weights(block))
        self.hidden, self.decode = (part, block), decode

    def forward(self, *operands: Tensor) -> Tensors:
        (part, block), count = self.hidden, len(operands) - len(self.names)
        weights = [nchw(weight) if weight.ndim == 4 else weight for weight in operands[count:]]
        if self.decode:
            weights = list(map(self.decode, weights, part.weights(block).values()))
        with with_weights(block, dict(zip(self.names, weights, strict=True))):
            return tuple(output.contiguous() for output in part.function(block, *operands[:count]))


@contextmanager
def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """`torch.func.functional_call` does the like, but refuses to run under the TorchScript tracer."""
    places = [name.rpartition(".") for name in weights]
    slots: list[tuple[Any, str]] = [(module.get_submodule(path)._parameters, name) for path, _, name in places]
    before = [table[name] for table, name in slots]
    try:
        for (table, name), weight in zip(slots, weights.values(), strict=True):
            table[name] = weight
        yield
    finally:
        for (table, name), weight in zip(slots, before, strict=True):
            table[name] = weight


class Run:
    """What a block's replacement calls to get its work done. This base class does it all in plain PyTorch."""

    halves_equal = False
    """Under CFG, the two halves of the batch are equal until the prompt enters. Only one need be computed."""

    def __init__(self, hosts_attention: Callable[..., Tensor] | None = None) -> None:
        self.hosts_attention = hosts_attention

    def distinct(self, x: Tensor) -> Tensor:
        return x[: len(x) // 2] if self.halves_equal else x

    def enter(self, forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The host has called `block`."""
        return forward(self, block, *args, **kwargs)

    def piece(self, function: Piece, block: nn.Module, *inputs: Tensor, layers: tuple[str, ...] = ("",)) -> Tensors:
        """`function(run, block, *inputs)`, which reads only those and `layers`, and so could be a CUDA graph."""
        return function(self, block, *inputs)

    def weights_of(self, block: nn.Module) -> AbstractContextManager[Any]:
        """Meanwhile, code outside any piece may read the block's weights."""
        return nullcontext()

    def can_join(self, block: nn.Module) -> bool:
        """Whether to run a block and those nested in it as one piece, in place of calling each."""
        return False

    def can_read(self, option: str) -> bool:
        """Whether the host's code for this network may look at an option of that name."""
        return True

    def attends_as(self, options: dict[str, Any]) -> bool:
        """Whether `attention` computes what the host would under these options."""
        return True

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        return part.function(block, *inputs)

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        """Whether to run `part`, which spans the whole block, in place of the block's smaller parts."""
        return False

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        """`hints` are what the host passes to its own attention here."""
        return self.hosts_attention(block, heads, q, k, v, **hints) if self.hosts_attention else attend(q, k, v, heads)

    def from_prompt(self, layer: nn.Module, prompt: Tensor) -> Tensor:
        """`layer(prompt)`, which need not be computed again until the prompt or the weights change."""
        return layer(prompt)

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        """`layer(silu(embedding))`, which can be computed for all blocks at once."""
        return layer(F.silu(embedding))


def layer_at(block: nn.Module, path: str) -> nn.Module | None:
    layer: Any = block
    for name in filter(None, path.split(".")):
        layer = getattr(layer, name, None)
    return layer if isinstance(layer, nn.Module) else None


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def twice(x: Tensor) -> Tensor:
    return torch.cat([x, x])


def nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def own_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The host's forward, whatever is set on the instance."""
    return type(block).forward(block, *args, **kwargs)


def stand_in(block: nn.Module, **changes: Any) -> nn.Module:
    """A shallow copy of `block` with some layers or settings changed. It shares all weights."""
    duplicate = copy.copy(block)
    duplicate._modules = dict(block._modules)
    for name, value in changes.items():
        setattr(duplicate, name, value)
    return duplicate
