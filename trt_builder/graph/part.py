"""A part: a pure function of a block's weights and some tensors, which one plan computes."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.open_sizes import Expression, bind, shape_under
from ..cuda.channels_last import channels_first, channels_last
from ..store.manifest import Shapes
from .convolutions import KERNELS
from .operators import weight
from .serialization import INPUT, OUTPUT, Nodes, load
from .token_wise import TokenAxes, token_axes

Tensors = tuple[Tensor, ...]
_NARROW = torch.float16, torch.bfloat16
_ON_KERNELS = {"convolve", "upsample", "group_norm", "neighbourhood"}
_BESIDE_KERNELS = {
    INPUT,
    OUTPUT,
    "weight",
    "aten.permute.default",
    "aten.clone.default",
    "aten.constant_pad_nd.default",
}


@dataclass(frozen=True)
class Part:
    """Inputs and outputs are contiguous, with their channels last. A UNet's parts are written by hand."""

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
    dtypes: tuple[str, ...] = ()
    """The inputs' dtypes, where those are not the model's."""

    takes_plans: bool = True
    """False if it is one kernel of the host's, which no compiler can look into."""

    def dtypes_of(self, count: int, usual: torch.dtype) -> list[torch.dtype]:
        return [getattr(torch, name) for name in self.dtypes] or [usual] * count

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
        """Return all that a plan reads, in order: the inputs, then views of the block's own weights.

        A plan assumes their layout. So a weight is copied if the host's block has laid it out anew, as H3's VAE does.
        """
        weights = (channels_last(each) if each.ndim == 4 else each for each in self.weights(block).values())
        return [*inputs, *map(Tensor.contiguous, weights)]

    def operand_shapes(self, block: nn.Module, shapes: Sequence[tuple[int, ...]]) -> Shapes:
        return (*shapes, *(tuple(each.shape) for each in self.operands(block, ())))

    def copy_bytes(self, block: nn.Module) -> int:
        """Return the size of the 8-bit copies of the `narrowed` layers."""
        weights = self.weights(block).items()
        return sum(each.numel() for name, each in weights if name.startswith(self.narrowed) and each.ndim > 1)


@dataclass(frozen=True)
class TracedPart(Part):
    """A subgraph of a traced block. `layers` has the names of its weights."""

    shapes: tuple[list[Expression], ...] = ()
    """The inputs' shapes. Each symbol is by itself the length of some axis."""
    text: str = ""
    """Its nodes, as JSON."""

    @classmethod
    def of(cls, name: str, nodes: Nodes, weights: Sequence[str]) -> "TracedPart":
        dtypes, shapes = zip(*(kind for target, _, _, kind in nodes if target == INPUT and kind), strict=True)
        text, targets = json.dumps(nodes), {node[0] for node in nodes}
        covered = targets & _ON_KERNELS and targets <= _ON_KERNELS | _BESIDE_KERNELS
        function, fused = functools.partial(_in_pytorch, text, dtypes), functools.partial(_on_kernels, text)
        own: Any = {"batched": 0, "dtypes": dtypes, "shapes": shapes, "text": text}
        own["takes_plans"] = "neighbourhood" not in targets
        return cls(name, function, tuple(weights), fused if covered else None, **own)

    def token_axes(self, symbol: str) -> TokenAxes | None:
        return _token_axes(self.text, symbol)

    def weights(self, block: nn.Module) -> dict[str, Tensor]:
        return {name: weight(block, name) for name in self.layers}

    def with_symbols(self, low: Shapes, usual: Shapes, high: Shapes, symbol: Callable[[int], Any] = int) -> Shapes:
        """Return the input shapes for a plan of this range. Open sizes come from `symbol(an example other than 1)`."""
        sizes, least, most = (bind(_flat(self.shapes), _flat(each)) for each in (usual, low, high))
        symbols = {name: size if least[name] == most[name] else symbol(max(size, 2)) for name, size in sizes.items()}
        return tuple(shape_under(shape, symbols) for shape in self.shapes)


class WeightFree(nn.Module):
    """A part as a function of its operands. It owns no parameter, so none can end up in a plan."""

    def __init__(self, part: Part, block: nn.Module, decode: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        """`decode(operand, the block's own weight)` gives the weight to compute with."""
        super().__init__()
        self.names = list(part.weights(block))
        self.hidden, self.decode = (part, block), decode

    def forward(self, *operands: Tensor) -> Tensors:
        (part, block), count = self.hidden, len(operands) - len(self.names)
        given = map(self.decode, operands[count:], part.weights(block).values()) if self.decode else operands[count:]
        weights = [channels_first(each) if each.ndim == 4 else each for each in given]  # TensorRT permutes no bytes.
        with with_weights(block, dict(zip(self.names, weights, strict=True))):
            return tuple(output.contiguous() for output in part.function(block, *operands[:count]))


@contextmanager
def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Give a module other weights for a while. `torch.func.functional_call` refuses to under the TorchScript tracer."""
    places = [name.rpartition(".") for name in weights]
    slots: list[tuple[Any, str]] = [(module.get_submodule(path)._parameters, name) for path, _, name in places]
    before = [table[name] for table, name in slots]
    try:
        for (table, name), each in zip(slots, weights.values(), strict=True):
            table[name] = each
        yield
    finally:
        for (table, name), each in zip(slots, before, strict=True):
            table[name] = each


def layer_at(block: nn.Module, path: str) -> nn.Module | None:
    layer: Any = block
    for name in filter(None, path.split(".")):
        layer = getattr(layer, name, None)
    return layer if isinstance(layer, nn.Module) else None


def _in_pytorch(text: str, dtypes: Sequence[str], block: nn.Module, *inputs: Tensor) -> Tensors:
    """Run a saved subgraph. Inputs that are wider than it was traced with ask for all of it in float32."""
    widened = any(each.dtype != getattr(torch, own) for each, own in zip(inputs, dtypes, strict=True))
    return tuple(each.contiguous() for each in _loaded(text, "float32" if widened else "")(block, *inputs))


def _on_kernels(text: str, toolkit: Any, block: nn.Module, *inputs: Tensor) -> Tensors:
    return tuple(each.contiguous() for each in _loaded(text, "kernels")(block, *inputs))


def _wide_weight(block: nn.Module, name: str) -> Tensor:
    found = weight(block, name)
    return found.float() if found.dtype in _NARROW else found


@functools.lru_cache(1024)
def _loaded(text: str, variant: str) -> Callable[..., Tensors]:
    swaps: Any = {"float32": {weight: _wide_weight, **dict.fromkeys(_NARROW, torch.float32)}, "kernels": KERNELS}
    return load(json.loads(text), "block", swaps.get(variant)).forward


@functools.lru_cache(1024)
def _token_axes(text: str, symbol: str) -> TokenAxes | None:
    return token_axes(json.loads(text), symbol)


def _flat(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    return [size for shape in shapes for size in shape]
