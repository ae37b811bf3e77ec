"""ComfyUI as a library, with no server: for the benchmark and the tests."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ...core.errors import TRTBuilderError

PACK = Path(__file__).parents[3]


def find_comfyui() -> Path | None:
    """Return `COMFYUI_PATH`, else the install that encloses the pack, else ~/comfy/ComfyUI."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not is_comfyui(Path(named)):
            raise TRTBuilderError(f"COMFYUI_PATH is {named}, which has no ComfyUI. Name the folder that holds comfy/.")
        return Path(named).absolute()
    return next(filter(is_comfyui, (PACK.parent.parent, Path.home() / "comfy" / "ComfyUI")), None)


def is_comfyui(folder: Path) -> bool:
    return (folder / "comfy" / "model_patcher.py").is_file()


def checked_root(folder: Path) -> Path:
    if not is_comfyui(root := folder.absolute()):
        raise TRTBuilderError(f"There is no ComfyUI in {root}. Name the folder that holds comfy/.")
    return root


def has_gpu() -> bool:
    """Ask the driver for a card. Importing torch would settle its allocator before ComfyUI can."""
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def start(root: Path, cpu: bool, dynamic_vram: bool = False) -> None:
    """Set ComfyUI up as its own start does. On a GPU, call this before torch is imported.

    With `dynamic_vram`, that is on wherever ComfyUI would turn it on.
    """
    sys.path.insert(0, str(root))
    from comfy.cli_args import args

    args.cpu = cpu
    if cpu:
        args.use_pytorch_cross_attention = True
    if dynamic_vram := dynamic_vram and not cpu:
        aimdo = importlib.import_module("comfy_aimdo.control")
        aimdo.init(nvml_pressure=True)
    if not cpu:
        importlib.import_module("cuda_malloc")  # It picks PyTorch's allocator.
    import comfy.model_management
    import comfy.model_patcher

    if dynamic_vram:
        if not aimdo.init_devices([(comfy.model_management.get_torch_device().index, 0)]):
            raise TRTBuilderError("ComfyUI's dynamic VRAM does not start on this machine. Add --no-dynamic-vram.")
        aimdo.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def hold_to(size: int) -> None:
    """Unload all, and leave ComfyUI only so many bytes of the card, as --reserve-vram does."""
    from comfy import model_management as management

    management.unload_all_models()
    management.soft_empty_cache()
    device = management.get_torch_device()
    management.EXTRA_RESERVED_VRAM = management.get_free_memory(device) - size
    if (aimdo := sys.modules.get("comfy_aimdo.control")) and aimdo.lib:
        aimdo.init(simple_vram_headroom=management.get_total_memory(device) - size, nvml_pressure=True)


def load_checkpoint(path: Path) -> Any:
    """Return the MODEL that Load Checkpoint gives."""
    import comfy.sd

    return comfy.sd.load_checkpoint_guess_config(str(path), output_vae=False, output_clip=False)[0]


def load_diffusion_model(path: Path, **options: Any) -> Any:
    """Return the MODEL that Load Diffusion Model gives."""
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path), options)
