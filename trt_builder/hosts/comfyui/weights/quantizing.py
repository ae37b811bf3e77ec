"""Writing a checkpoint as an INT8 file that ComfyUI loads by itself."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import deserialize, safe_open
from safetensors.torch import save
from torch import Tensor

from ....core.errors import BadCheckpoint, TRTBuilderError, summary
from ....core.file_kinds import SAFETENSORS
from ....kernels.int8_operators import group_for
from ....models.transformers import UNKNOWN
from ....models.unet.int8_layers import rounded_layers
from ....store.files import replacing
from ....weights.formats import INT8, is_packed
from ....weights.formats.int8 import quantized, suits
from ...checkpoint_files import raise_the_cause, read_checkpoint


def quantize_file(source: Path, target: Path) -> int:
    """Write a checkpoint with its blocks in INT8, and all else as it is. Returns the number of changed layers."""
    import comfy.model_detection
    import comfy.sd

    tensors, metadata = read_checkpoint(source), None
    if source.suffix.lower() in SAFETENSORS:
        with safe_open(source, "pt") as file:
            metadata = file.metadata()
    try:
        model = comfy.sd.load_diffusion_model_state_dict(dict(tensors), metadata=metadata)
    except Exception as error:  # Its loader raises what it likes.
        raise_the_cause(source)
        raise BadCheckpoint(f"ComfyUI cannot load {source.name} ({summary(error)}). Update ComfyUI.") from error
    if model is None:
        raise_the_cause(source)
        raise BadCheckpoint(f"ComfyUI finds no diffusion model in {source.name}. Name a checkpoint or such a model.")
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    prefix *= any(name.startswith(prefix) for name in tensors)
    layers = {prefix + path: layer for path, layer in linear_layers(model.model.diffusion_model).items()}
    paths = [path for path in layers if f"{path}.weight" in tensors]
    if any(is_packed(x.weight) for x in layers.values()) or any(tensors[f"{x}.weight"].itemsize == 1 for x in paths):
        raise BadCheckpoint(f"{source.name} is quantised already, and the errors would add up. Name the 16-bit file.")
    if not paths:
        raise BadCheckpoint(f"{source.name} has no blocks under ComfyUI's names. Save it with ModelSave there first.")
    del model, layers
    for path in paths:
        tensors |= in_int8(path, tensors[f"{path}.weight"])
    _write(target, tensors, metadata)
    return len(paths)


def linear_layers(network: Any) -> dict[str, Any]:
    """Return the layers of a network's blocks that INT8 suits."""
    if type(network).__name__ == "UNetModel":
        return rounded_layers(network)
    layers = (each for path, block in UNKNOWN.find_blocks(network).items() for each in block.named_modules(prefix=path))
    return {path: layer for path, layer in layers if suits(layer)}


def int8_state_dict(network: Any) -> dict[str, Tensor]:
    """Return what `quantize_file` would write for a file of this network alone."""
    tensors = network.state_dict()
    for path in linear_layers(network):
        tensors |= in_int8(path, tensors[f"{path}.weight"])
    return tensors


def in_int8(path: str, weight: Tensor) -> dict[str, Tensor]:
    """Return a layer's entries in the file."""
    from comfy.model_management import get_torch_device

    group = group_for(weight.shape[1])
    rounded, scales = quantized(weight.to(get_torch_device()), group)
    if not scales.isfinite().all():
        raise BadCheckpoint(f"The weights of {path} are not finite, so the file is damaged. Download it again.")
    form = format_entry(format=INT8.names[0], convrot=True, convrot_groupsize=group)
    entries = {"weight": rounded, "weight_scale": scales, "comfy_quant": form}
    return {f"{path}.{name}": tensor.cpu() for name, tensor in entries.items()}


def format_entry(**form: Any) -> Tensor:
    """Return a layer's `comfy_quant`, which tells ComfyUI how it is stored."""
    return torch.tensor(list(json.dumps(form).encode()), dtype=torch.uint8)


def _write(target: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> None:
    """Write safetensors. That library's own writer refuses tied weights, and works in a hidden file of mode 0600."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # Each then lies at a multiple of its size.
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        ((_, empty),) = deserialize(save({name: tensors[name].new_empty(0)}))
        span = [end, end := end + tensors[name].nbytes]
        header[name] = {"dtype": empty["dtype"], "shape": tensors[name].shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    try:
        # If the process is killed, this name shows what the file is, and the next run takes its place.
        with replacing(target, f"{target.name}.partial") as partial, partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.write(tensors[name].detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise TRTBuilderError(f"{target} could not be written ({summary(error)}). Name another place.") from error
