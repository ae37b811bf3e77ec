"""Opening a checkpoint with diffusers: one file, or a folder of its own layout."""

import importlib
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError, safe_open

from ...core.errors import BadCheckpoint, TRTBuilderError, UnsupportedModel, summary
from ...core.file_kinds import require_weights
from ...core.host import Architecture
from ...core.packages import install_command
from ...core.paths import config_folder, existing
from ..checkpoint_files import raise_the_cause, read_checkpoint
from .describe import describe, describe_vae

_PIPELINES = {"xl_base": "StableDiffusionXLPipeline", "xl_refiner": "StableDiffusionXLImg2ImgPipeline"}
_PIPELINES |= {"playground-v2-5": "StableDiffusionXLPipeline", "xl_inpaint": "StableDiffusionXLInpaintPipeline"}
_PIPELINES |= dict.fromkeys(("inpainting", "inpainting_v2"), "StableDiffusionInpaintPipeline")
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
_OF_A_BAD_VALUE = OSError, ValueError, RuntimeError, LookupError, AttributeError, TypeError
_UNET_PREFIX = "model.diffusion_model."


class Checkpoint:
    """A single file has no configuration. diffusers takes that from the Hub, or from the folder `config`."""

    def __init__(self, path: Path, config: Path | None = None, transformers: bool = False) -> None:
        """With `transformers`, a folder may hold one of those in place of a UNet."""
        self.path, self._config = existing(path), config and config_folder(config)
        require_weights(self.path)
        try:
            self._diffusers: Any = importlib.import_module("diffusers")
        except ImportError as error:
            command = install_command("diffusers transformers accelerate")
            raise TRTBuilderError(f"This needs diffusers. Run: {command}") from error
        self.has_a_transformer = transformers and (self.path / "transformer" / "config.json").is_file()
        if self.path.is_dir() and not (self.has_a_transformer or (self.path / "unet" / "config.json").is_file()):
            others = ", or of a transformer" * transformers
            raise BadCheckpoint(
                f"{self.path} has no unet/config.json. Name the diffusers folder of SD 1.x, SD 2.x or SDXL{others}."
            )

    def architectures(self, dtype: str) -> dict[str, Architecture]:
        """Return the "unet", and in a folder the "decoder" as its pipeline runs it. A folder's weights are not read."""
        if self.path.is_file():
            return {"unet": replace(describe(self.unet()), dtype=dtype)}
        found = {"unet": replace(describe(self._empty("UNet2DConditionModel", "unet")), dtype=dtype)}
        if (self.path / "vae" / "config.json").is_file():
            vae = self._empty("AutoencoderKL", "vae")
            widened = dtype == "float16" and vae.config.force_upcast and (self.path / "text_encoder_2").is_dir()
            found["decoder"] = replace(describe_vae(vae)["decoder"], dtype="float32" if widened else dtype)
        return found

    def unet(self) -> Any:
        """Load the UNet in the dtype of its file, which is mapped and not copied."""
        kind, dtype = self._diffusers.UNet2DConditionModel, self.stored_dtype()
        with self._loading():
            if self.path.is_dir():
                return kind.from_pretrained(self.path, subfolder="unet", torch_dtype=dtype, variant=self._variant())
            config = {"config": str(self._config), "subfolder": "unet"} if self._config else {}
            return kind.from_single_file(self._tensors(), torch_dtype=dtype, **config).eval()

    def pipeline(self, dtype: torch.dtype, **components: Any) -> Any:
        with self._loading():
            if self.path.is_dir():
                kind = self._diffusers.DiffusionPipeline
                if self.has_a_transformer:  # SD 3 is often saved without its T5, and then loads only if told so.
                    components |= {name: None for name, x in kind.load_config(self.path).items() if x == [None, None]}
                return kind.from_pretrained(self.path, torch_dtype=dtype, variant=self._variant(), **components)
            if self._config:
                name = json.loads((self._config / "model_index.json").read_bytes())["_class_name"]
                components["config"] = str(self._config)
            else:
                from diffusers.loaders.single_file_utils import infer_diffusers_model_type

                name = _PIPELINES.get(infer_diffusers_model_type(self._tensors()), "StableDiffusionPipeline")
            # diffusers would go by the file's suffix, of which it knows fewer.
            with mock.patch("diffusers.loaders.single_file.load_single_file_checkpoint", return_value=self._tensors()):
                return getattr(self._diffusers, name).from_single_file(str(self.path), torch_dtype=dtype, **components)

    def stored_dtype(self) -> torch.dtype:
        if self.path.is_file():
            return next(weight.dtype for name, weight in self._tensors().items() if name.startswith(_UNET_PREFIX))
        files = sorted(self.path.glob("unet/*.safetensors"), key=lambda file: ".fp16" in file.name)
        with self._loading():
            for file in files[:1]:
                with safe_open(file, "pt") as tensors:
                    return _DTYPES.get(tensors.get_slice(next(iter(tensors.keys()))).get_dtype(), torch.float32)
        return torch.float32

    def _tensors(self) -> dict[str, Any]:
        tensors = read_checkpoint(self.path)
        if not any(name.startswith(f"{_UNET_PREFIX}input_blocks.") for name in tensors):
            raise_the_cause(self.path)
            raise UnsupportedModel(f"{self.path.name} has no UNet of SD 1.x, SD 2.x or SDXL. Name a whole checkpoint.")
        return tensors

    def _empty(self, class_name: str, folder: str) -> Any:
        kind = getattr(self._diffusers, class_name)
        with self._loading(), torch.device("meta"):
            config = kind.load_config(self.path / folder)
            if config.get("_class_name", class_name) != class_name:
                raise UnsupportedModel(f"Its {folder} is a {config['_class_name']}. Engines are for {class_name}.")
            return kind.from_config(config)

    def _variant(self) -> str | None:
        folder = "transformer" if self.has_a_transformer else "unet"
        names = [path.name for path in self.path.glob(f"{folder}/diffusion_pytorch_model*")]
        return "fp16" if names and all(".fp16" in name for name in names) else None

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, pickle.UnpicklingError, EOFError, *_OF_A_BAD_VALUE) as error:
            raise_the_cause(self.path)
            needs_hub = self.path.is_file() and not self._config and isinstance(error, OSError)
            offline = "Without the Hub, pass --config with a diffusers folder of the same architecture."
            unsuited = ", and that --config is of its architecture" * bool(self._config)
            remedy = offline if needs_hub else f"Check that it is whole{unsuited}, or download it again."
            raise BadCheckpoint(f"{self.path.name} cannot be loaded ({summary(error)}). {remedy}") from error
