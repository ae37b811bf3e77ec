"""Files in FP8 and GGUF for the benchmark and the tests, and ComfyUI-GGUF's loader with no server around it."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core.errors import TRTBuilderError
from ...weights.formats import GGUF
from . import format_code, sampling
from .quantizing import format_entry

_PACK = "ComfyUI-GGUF"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_GGUF_BLOCK = 256


def in_scaled_fp8(weights: dict[str, Tensor], **settings: Any) -> dict[str, Tensor]:
    """As in ComfyUI's own "scaled" checkpoints: each matrix of a block in FP8, with one scale."""
    form = format_entry(format="float8_e4m3fn", **settings)
    scaled = dict(weights)
    for name, weight in weights.items():
        if _is_matrix_of_a_block(name, weight):
            scale = weight.abs().max().float() / _FP8_MAX
            scaled[name] = (weight.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
            scaled |= {f"{name}_scale": scale, name.removesuffix("weight") + "comfy_quant": form.clone()}
    return scaled


def write_gguf(path: Path, weights: dict[str, Tensor], type_of: Callable[[str], str]) -> None:
    """Each matrix of a block becomes seeded blocks of the type that is named for it."""
    import gguf

    _gguf_nodes()
    writer, types = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType  # The pack only checks that name.
    generator = torch.Generator(sampling.device()).manual_seed(0)
    for name, weight in weights.items():
        if _is_matrix_of_a_block(name, weight) and not weight.shape[1] % _GGUF_BLOCK:
            blocks = GGUF.seeded_blocks(kind := type_of(name), weight.shape, generator)
            writer.add_tensor(name, blocks.view(len(weight), -1).cpu().numpy(), raw_dtype=types[kind])
        elif weight.dtype == torch.bfloat16 and weight.ndim == 2:
            writer.add_tensor(name, weight.cpu().view(torch.uint8).numpy(), raw_dtype=types.BF16)
        else:
            writer.add_tensor(name, weight.float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_gguf(path: Path) -> Any:
    """The MODEL that Unet Loader (GGUF) gives."""
    import folder_paths

    folder_paths.add_model_folder_path("unet", str(path.parent), is_default=True)
    return _gguf_nodes()["UnetLoaderGGUF"]().load_unet(path.name)[0]


def find_gguf_pack() -> Path | None:
    """Among ComfyUI's custom nodes, or beside it."""
    import folder_paths

    root = Path(folder_paths.__file__).parent
    entries = (folder / _PACK / "__init__.py" for folder in (root / "custom_nodes", root.parent))
    return next(filter(Path.is_file, entries), None)


def _gguf_nodes() -> dict[str, Any]:
    if _PACK not in sys.modules:
        if (entry := find_gguf_pack()) is None:
            raise TRTBuilderError(f"A GGUF file needs {_PACK}. Install it in ComfyUI's custom_nodes.")
        spec: Any = importlib.util.spec_from_file_location(_PACK, entry)
        sys.modules[_PACK] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACK])
        format_code.adopt()
    return sys.modules[_PACK].NODE_CLASS_MAPPINGS


def _is_matrix_of_a_block(name: str, weight: Tensor) -> bool:
    return ("blocks." in name or "layers." in name) and name.endswith(".weight") and weight.ndim == 2
