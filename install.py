"""Installs the backend that suits this PyTorch. ComfyUI's Manager runs it after requirements.txt. Safe to repeat."""

import importlib.util
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

# Embedded Pythons do not put a script's folder on the path.
sys.path.insert(0, str(Path(__file__).parent))

from trt_builder.backends import tensorrt_library


def missing_package(cuda_version: str | None) -> str | None:
    """A TensorRT that is already there is kept. A PyTorch without CUDA gets ONNX Runtime."""
    if cuda_version is None:
        return None if importlib.util.find_spec("onnxruntime") else "onnxruntime"
    return None if tensorrt_library.installed() else tensorrt_library.requirement(cuda_version)


def pinned_versions() -> str:
    """What the host has installed, as constraints, so that pip changes none of it."""
    names = {package.metadata["Name"] for package in metadata.distributions() if package.metadata["Name"]}
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(names))


def main() -> int:
    try:
        import torch
    except ImportError:
        print(f"TRT Builder: {sys.executable} has no PyTorch. Run install.py with the Python that runs ComfyUI.")
        return 1
    package = missing_package(torch.version.cuda)
    if package is None:
        print("TRT Builder: nothing to install.")
        return 0
    with TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        constraints.write_text(pinned_versions(), encoding="utf-8")
        code = subprocess.call([sys.executable, "-m", "pip", "install", "--constraint", str(constraints), package])
    if code:
        print(f"TRT Builder: {package} was not installed; pip says why above. The 'torch' backend works without it.")
    return code


if __name__ == "__main__":
    sys.exit(main())
