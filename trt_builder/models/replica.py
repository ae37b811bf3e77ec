"""How a block's weights are stored, and a replica of the block that computes with them as they are."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.precisions import DEFAULT_PRECISION
from ..core.records import dtype_name, optional, stored_as
from ..weights.formats import FORMATS, INT8, PLAIN, Format, format_of, is_plain, settings_of
from ..weights.formats import is_linear as is_linear
from ..weights.formats.int8 import WIDE_INPUTS
from ..weights.formats.plain import Settings
from ..weights.lease import stored
from .layers import lies_under

_SCALES = {name: form for form in reversed(FORMATS) for name in form.scales}


@dataclass(frozen=True)
class Storage:
    """How a block differs from one whose weights all have the dtype that it computes in."""

    dtypes: dict[str, str]
    """Of the weights that have another, and of all scales."""
    rounds_inputs: dict[str, bool] = stored_as("fp8_inputs")  # noqa: RUF009
    """For the quantised layers of which `Host.rounds_inputs` tells."""
    settings: dict[str, Settings] | None = optional(None)  # noqa: RUF009
    """For the layers whose format has any."""

    @classmethod
    def of(
        cls,
        block: nn.Module,
        dtype: str,
        rounds_inputs: Callable[[Any], bool | None],
        dtype_of: Callable[..., Any],
        without: Sequence[str] = (),
    ) -> "Storage":
        """Describe a block, with the lender's `dtype_of`. Raises NotCovered if a weight is in no known format."""
        dtypes, settled, settings = {}, {}, {}
        for path, layer in (each for each in block.named_modules() if not lies_under(each[0], without)):
            if found := settings_of(layer, tensors := stored(layer)):
                settings[path] = found
            for name, weight in tensors.items():
                own = dtype_name(dtype_of(layer, name, weight))
                if own != dtype or name in _SCALES:
                    dtypes[f"{path}.{name}".lstrip(".")] = own
                if name == "weight" and not is_plain(own) and (said := rounds_inputs(layer)) is not None:
                    settled[path] = said
        return cls(dtypes, settled, settings or None)


class StoredLinear(nn.Module):
    """A linear layer whose format says how its product runs."""

    settings: Sequence[tuple[str, Any]] = ()

    def __init__(
        self, in_features: int, out_features: int, form: Format, round_inputs: bool, settings: Settings | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self._format = in_features, out_features, form
        self.fp8_inputs = round_inputs and form.can_round_inputs(in_features, out_features)
        if settings:  # A layer's own attributes count for the block's kind, which stored engines name.
            self.settings = sorted(settings.items())

    def forward(self, x: Tensor) -> Tensor:
        bias = None if (own := self._parameters["bias"]) is None else own.to(x.dtype)
        return self._format.linear(x, self._parameters, bias, self.fp8_inputs, dict(self.settings))

    @property
    def precision(self) -> str:
        """The precision of its products."""
        rounds = self.fp8_inputs or (self._format is INT8 and WIDE_INPUTS not in dict(self.settings))
        return self._format.precision if rounds else DEFAULT_PRECISION

    def seeded_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        shape = self.out_features, self.in_features
        return self._format.seeded(shape, self._parameters, dict(self.settings), generator)


class CalledOut(nn.Module):
    """The place, in a replica, of a layer that only the host can run."""

    weight = bias = None


def replica_of(
    block: nn.Module,
    storage: Storage,
    dtype: str,
    precision: str,
    drop: Collection[str] = (),
    without: Sequence[str] = (),
) -> nn.Module:
    """Return a copy with its weights on the meta device, less the attributes in `drop` and the layers in `without`.

    It is the same in the host and in the build process.
    """

    def copied(layer: Any, prefix: str) -> nn.Module:
        if prefix[:-1] in without:
            return CalledOut()
        shapes = {name: w.shape for name, w in (*layer._parameters.items(), *layer._buffers.items()) if w is not None}
        if is_linear(layer):
            scales = [name for name in _SCALES if prefix + name in storage.dtypes]
            settings = (storage.settings or {}).get(prefix[:-1], {})
            form = format_of(storage.dtypes.get(f"{prefix}weight", dtype), settings)
            rounds = form is not PLAIN and storage.rounds_inputs.get(prefix[:-1], precision == form.precision)
            if form is INT8 and storage.rounds_inputs.get(prefix[:-1]) is False:
                settings = settings | {WIDE_INPUTS: True}
            form = _SCALES[scales[0]] if scales and form is PLAIN else form
            replica: Any = StoredLinear(layer.in_features, layer.out_features, form, rounds, settings)
            replica._parameters["bias"] = None
            shapes |= dict.fromkeys(scales, (1,)) | form.shapes(settings)
        else:
            replica, hooks = copy.copy(layer), type(layer._forward_hooks)
            for name in ("forward", *drop):
                vars(replica).pop(name, None)
            replica._parameters, replica._buffers = dict.fromkeys([*layer._parameters, *layer._buffers]), {}
            replica._forward_hooks, replica._forward_pre_hooks = hooks(), hooks()
            replica._modules = {n: None if x is None else copied(x, f"{prefix}{n}.") for n, x in layer._modules.items()}
        for name, shape in shapes.items():
            empty = torch.empty(shape, dtype=getattr(torch, storage.dtypes.get(prefix + name, dtype)), device="meta")
            replica._parameters[name] = nn.Parameter(empty, requires_grad=False)
        return replica

    return copied(block, "")
