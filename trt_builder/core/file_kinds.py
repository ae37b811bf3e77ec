"""Naming a file for what it is, by its first bytes. Downloads go wrong in many ways, and keep their name."""

import json
import re
import zipfile
from pathlib import Path
from typing import BinaryIO

from .errors import BadCheckpoint

SAFETENSORS = ".safetensors", ".sft"
_MAX_HEADER = 10**8
_AGAIN = "Delete it, and download it again."
_NAME_A_MODEL = "Name the model's .safetensors file."
_FAILED_DOWNLOADS = {
    rb"\Z": f"is empty. {_AGAIN}",
    rb"\0+\Z": f"starts with nothing but zeros, as an unfinished download does. {_AGAIN}",
    rb"version https://\S+/spec/v1": "is a Git LFS pointer, and not the file itself. Run git lfs pull in its clone.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)": "is a saved web page. Use the site's download link, "
    "and log in first if it asks for that.",
}
_OTHER_FORMATS = {
    rb"GGUF": "is a GGUF file, which only ComfyUI's GGUF nodes load. Give `trt-builder build` a workflow with those, "
    "or name a .safetensors file.",
    rb"(\xef\xbb\xbf)?\s*[\[{]": f"is JSON, and has no weights. {_NAME_A_MODEL}",
    rb"(\xef\xbb\xbf)?((#.*|---\r?|[ \r]*)\n)*[A-Za-z_]\w*:\s": f"is YAML, and has no weights. {_NAME_A_MODEL}",
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP": f"is an image. {_NAME_A_MODEL}",
    rb"": f"is neither safetensors nor a file of PyTorch's. {_NAME_A_MODEL}",
}


def failed_download(data: bytes) -> str | None:
    """Return what a file is in place of the one that was wanted, as the rest of a sentence and its remedy."""
    return _first_match(_FAILED_DOWNLOADS, data)


def require_weights(path: Path) -> None:
    """Raise unless a file is whole, and is safetensors or PyTorch's own as its suffix says. A folder passes."""
    try:
        if path.is_dir():
            return
        with path.open("rb") as file:
            problem = _problem(file, path.stat().st_size, path.suffix.lower() in SAFETENSORS)
    except OSError as error:
        problem = f"cannot be read ({error.strerror}). Grant access, or name another file."
    if problem:
        raise BadCheckpoint(f"{path.name} {problem}")


def _problem(file: BinaryIO, size: int, named_safetensors: bool) -> str | None:
    start = file.read(4096)
    if start[8:9] == b"{" and (length := int.from_bytes(start[:8], "little")) < _MAX_HEADER:
        file.seek(8)
        try:
            entries = (x for name, x in json.loads(file.read(length)).items() if name != "__metadata__")
            whole = 8 + length + max((entry["data_offsets"][1] for entry in entries), default=0)
        except (ValueError, LookupError, TypeError, RecursionError):
            return f"is {'cut short' if size < 8 + length else 'damaged'} within its header. {_AGAIN}"
        if size != whole:
            return f"is {'cut short' if size < whole else 'damaged'}: it has {size:,} bytes of {whole:,}. {_AGAIN}"
        return None if named_safetensors else "is a safetensors file. Give it a name that ends in .safetensors."
    if start.startswith(b"PK\3\4"):
        try:
            names = zipfile.ZipFile(file).namelist()
        except zipfile.BadZipFile:
            return f"is cut short. {_AGAIN}"
        if not any(name.endswith("/data.pkl") for name in names):
            return "is a ZIP archive. Unpack it, and name the model in it."
    elif not re.match(rb"\x80[\2-\5]", start):  # A pickle.
        return failed_download(start) or _first_match(_OTHER_FORMATS, start)
    return "is a file of PyTorch's, and not safetensors. Give it a name that ends in .ckpt." * named_safetensors or None


def _first_match(texts: dict[bytes, str], data: bytes) -> str | None:
    return next((text for pattern, text in texts.items() if re.match(pattern, data)), None)
