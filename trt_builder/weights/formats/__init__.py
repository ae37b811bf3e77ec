"""The registry of the formats that weights are stored in. Each is one file here."""

from typing import Any

from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.host import Architecture
from ...core.reasons import Code
from ...core.records import dtype_name
from . import torchao
from .fp8 import Fp8
from .gguf import DiffusersGguf, Gguf, NeoGguf
from .int8 import Int8
from .kitchen import Kitchen
from .plain import Format, Settings

FORMATS = (
    PLAIN := Format(),
    Fp8(),
    INT8 := Int8(),
    Kitchen("nvfp4", "TensorCoreNVFP4Layout", "nvfp4"),
    Kitchen("mxfp8", "TensorCoreMXFP8Layout", "mxfp8"),
    Kitchen("w4a4", "TensorCoreConvRotW4A4Layout", "convrot_w4a4"),
    Kitchen("w4a8", "AsymW4A8Int8Layout", "asym_w4a8_int8", "w6a8_int8"),
    GGUF := Gguf("gguf"),
    DIFFUSERS_GGUF := DiffusersGguf("diffusers-gguf"),
    NEO_GGUF := NeoGguf("neo-gguf"),
)
_BY_DTYPE = {dtype: form for form in FORMATS for dtype in form.dtypes}
_BY_NAME = {form.precision: form for form in FORMATS}
_IN_FILES = {None, *(name for form in FORMATS for name in form.names)}


class UnknownFormat(NotCovered):
    """A weight's format is unknown. Unlike a damaged weight, that is no obstacle for the rest of its block."""


def format_of(dtype: Any, settings: Settings | None = None) -> Format:
    if settings and "format" in settings:
        return _BY_NAME[settings["format"]]
    if (form := _BY_DTYPE.get(dtype_name(dtype))) is None:
        raise UnknownFormat(Code.UNKNOWN_FORMAT("a weight", dtype_name(dtype)))
    return form


def is_plain(dtype: Any) -> bool:
    return dtype_name(dtype) in PLAIN.dtypes


def is_linear(layer: nn.Module) -> bool:
    return type(layer).__name__ in ("Linear", "GGUFLinear", "StoredLinear")


def settings_of(layer: Any, own: dict[str, Tensor]) -> Settings:
    """Return the settings of a layer whose plain tensors are `own`. Raises UnknownFormat if plans cannot read them."""
    if (stated := getattr(layer, "quant_format", None)) not in _IN_FILES:
        raise UnknownFormat(Code.UNKNOWN_FORMAT("a weight", stated))
    dtype = dtype_name(own["weight"].dtype) if "weight" in own and is_linear(layer) else None
    settings = next(filter(None, (form.settings_of(layer, own) for form in FORMATS if dtype in form.dtypes)), {})
    read = format_of(dtype, settings).shapes(settings) if settings else {}
    if not all(format_of(tensor.dtype).exports or name in read for name, tensor in own.items()):
        raise UnknownFormat(Code.UNKNOWN_FORMAT(f"a {type(layer).__name__}", "packed weights"))
    return settings


def formats_in(architecture: Architecture) -> set[Format]:
    """Return the formats of a model's blocks, other than the plain one."""
    return {
        format_of(dtype, entry.get("settings", {}).get(name.rpartition(".")[0]))
        for entry in architecture.config.get("storage", ())
        for name, dtype in entry["dtypes"].items()
    } - {PLAIN}


def exports(architecture: Architecture) -> bool:
    return all(form.exports for form in formats_in(architecture))


def is_packed(weight: Any) -> bool:
    return type(weight) not in (Tensor, nn.Parameter)


def is_int8(weight: Any) -> bool:
    """Tell whether a packed weight is in ComfyUI's INT8."""
    return not torchao.is_torchaos(weight) and INT8.unpack(weight, _inner(weight)) is not None


def unpacked(name: str, weight: Any) -> dict[str, Tensor]:
    """Return a weight as plain tensors. A quantised one is several, such as its bytes and its scale."""
    if not is_packed(weight):
        return {name: weight}
    inner = _inner(weight)
    for form in FORMATS:
        if found := form.unpack(weight, inner):
            return {name + suffix: tensor for suffix, tensor in found.items()}
    raise UnknownFormat(Code.UNKNOWN_FORMAT(name, type(weight).__name__))


def _inner(weight: Any) -> dict[str, Tensor]:
    """Return the tensors inside a weight of comfy-kitchen's or torchao's. Another library's may mean something else."""
    if torchao.is_torchaos(weight):
        return torchao.tensors_inside(weight)
    flatten = getattr(weight, "__tensor_flatten__", None) if type(weight).__name__ == "QuantizedTensor" else None
    return {each: getattr(weight, each) for each in flatten()[0]} if flatten else {}


def operand_of(tensor: Tensor) -> Tensor:
    """Return a weight, or any other tensor, as an exported graph takes it."""
    return _BY_DTYPE.get(dtype_name(tensor.dtype), PLAIN).as_operand(tensor)
