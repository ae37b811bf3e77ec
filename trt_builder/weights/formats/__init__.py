"""The registry of the formats that weights are stored in. Each is one file here."""

from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.host import Architecture
from ...core.records import dtype_name
from .fp8 import Fp8
from .int8 import Int8
from .plain import Format

FORMATS = (PLAIN := Format(), Fp8(), INT8 := Int8())
_BY_DTYPE = {dtype: form for form in FORMATS for dtype in form.dtypes}


def format_of(dtype: Any) -> Format:
    if (form := _BY_DTYPE.get(dtype_name(dtype))) is None:
        raise NotCovered(f"weights are stored as {dtype_name(dtype)}, which plans cannot read")
    return form


def formats_in(architecture: Architecture) -> set[Format]:
    """Those of a transformer's blocks, other than the plain one."""
    entries = architecture.config.get("storage", ())
    return {format_of(dtype) for entry in entries for dtype in entry["dtypes"].values()} - {PLAIN}


def is_packed(weight: Any) -> bool:
    return type(weight) not in (Tensor, nn.Parameter)


def unpacked(name: str, weight: Any) -> dict[str, Tensor]:
    """A weight as plain tensors. A quantised one is several, such as its bytes and its scale."""
    if not is_packed(weight):
        return {name: weight}
    inner = [getattr(weight, each) for each in getattr(weight, "__tensor_flatten__", lambda: [()])()[0]]
    for form in FORMATS:
        if found := form.unpack(weight, inner):
            return {name + suffix: tensor for suffix, tensor in found.items()}
    raise NotCovered(f"{name} is stored as a {type(weight).__name__} that plans cannot read")


def operand_of(tensor: Tensor) -> Tensor:
    """A weight, or any other tensor, as an exported graph takes it."""
    return _BY_DTYPE.get(dtype_name(tensor.dtype), PLAIN).as_operand(tensor)
