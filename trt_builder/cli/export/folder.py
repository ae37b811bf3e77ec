"""The exported folder. It appears whole and checked, or not at all."""

import ctypes
import gc
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from ...bench.meters import peak_of
from ...compiler.onnx_export import USES_TORCHSCRIPT
from ...core.errors import TRTBuilderError, UnsupportedModel
from ...core.packages import install_command, is_importable
from ...core.records import dtype_name
from ...hosts.diffusers.checkpoints import Checkpoint
from ...hosts.diffusers.describe import describe, is_diffusers_own
from . import networks, onnx_file

_M_MMAP_THRESHOLD = -3


def export(path: Path, config: Path | None, output: Path, dtype: str, text_encoders: bool, vae: bool) -> dict[str, Any]:
    if USES_TORCHSCRIPT:
        raise TRTBuilderError(f"Whole networks need PyTorch 2.8 or later, and this is {torch.__version__}. Update it.")
    if not is_importable("onnxruntime"):
        raise TRTBuilderError(f"The check of the result needs ONNX Runtime. Run: {install_command('onnxruntime')}")
    from .check import check

    _return_freed_memory()
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(".partial", f"{output.name}.", output.parent) as temporary,
        peak_of(lambda: psutil.Process().memory_info().rss, 0.02) as peak,
    ):
        folder, rows = Path(temporary, "export"), []
        written = _write(Checkpoint(path, config), folder, getattr(torch, dtype), text_encoders, vae)
        gc.collect()
        for name, (own_dtype, cases) in written.items():
            _say(f"checking {name}")
            error = check(folder / name / onnx_file.FILE, cases, own_dtype)
            onnx_file.embed_if_small(folder / name)
            size = sum(file.stat().st_size for file in (folder / name).glob("model.*"))
            facts = {"dtype": dtype_name(own_dtype), "bytes": size, "relative_error": error}
            rows.append({"file": f"{name}/{onnx_file.FILE}", **facts})
        if output.exists():
            output.rmdir()
        folder.rename(output)
    return {"output": str(output), "models": rows, "peak_ram_bytes": peak.bytes}


def _write(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, text_encoders: bool, vae: bool) -> dict[str, Any]:
    """Export each network, and return its dtype and the examples to check it with."""
    from .check import examples

    _say("loading the checkpoint")
    pipeline: Any = checkpoint.pipeline(checkpoint.stored_dtype()) if text_encoders or vae else None
    unet = pipeline.unet if pipeline else checkpoint.unet()
    describe(unet)
    if unet.class_embedding is not None or (vae and not is_diffusers_own(pipeline.vae, "AutoencoderKL")):
        raise UnsupportedModel("This model has a class embedding or an unusual VAE, which cannot be exported.")
    wanted = [(networks.unet(unet), dtype)]
    for name in ("text_encoder", "text_encoder_2") if text_encoders else ():
        if (encoder := getattr(pipeline, name, None)) is not None:
            wanted.append((networks.text_encoder(name, encoder), dtype))
    if vae:
        overflows = hasattr(pipeline, "text_encoder_2") and pipeline.vae.config.force_upcast
        wanted += [(half, torch.float32 if overflows else dtype) for half in networks.vae(pipeline.vae)]
    written = {}
    for network, own_dtype in wanted:
        _say(f"writing {network.folder}")
        (target := folder / network.folder).mkdir(parents=True)
        onnx_file.write(network, own_dtype, target)
        module = network.module
        (module.save_config if hasattr(module, "save_config") else module.config.save_pretrained)(target)
        written[network.folder] = own_dtype, examples(network, own_dtype)
    if pipeline:
        _write_the_rest(pipeline, folder)
    return written


def _write_the_rest(pipeline: Any, folder: Path) -> None:
    if getattr(pipeline, "safety_checker", None) is not None:
        _say("the safety checker is left out")
        pipeline.register_modules(safety_checker=None, feature_extractor=None)
    pipeline.save_config(folder)
    pipeline.scheduler.save_pretrained(folder / "scheduler")
    for name in ("tokenizer", "tokenizer_2"):
        if (tokenizer := getattr(pipeline, name, None)) is not None:
            tokenizer.save_pretrained(folder / name)
            if hasattr(tokenizer, "backend_tokenizer"):  # Releases of transformers before 5 read these two files.
                tokenizer.backend_tokenizer.model.save(str(folder / name))


def _return_freed_memory() -> None:
    """Have glibc give back the memory of weights that were widened for a moment, which is most of a GB."""
    if sys.platform == "linux" and (configure := getattr(ctypes.CDLL(None), "mallopt", None)):
        configure(_M_MMAP_THRESHOLD, 128 << 10)


def _say(text: str) -> None:
    print(f"export: {text}", file=sys.stderr, flush=True)
