"""Installs what TRT Builder needs, and changes no package that is there. Safe to repeat.

ComfyUI's Manager runs it after requirements.txt. WebUI and Forge run it at every launch, so it never imports torch.
"""

import importlib
import importlib.util
import io
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

PACK = Path(__file__).absolute().parent
OWN_PACKAGES = PACK / ".packages" / str(sys.implementation.cache_tag)
"""For the build process alone: see trt_builder/compiler/launch.py."""

FOR_THE_HOST = ("filelock", "platformdirs", "psutil", "safetensors")
# PyTorch before 2.8 exports without onnxscript.
FOR_BUILDS = {"onnx": (0, 0), "polygraphy": (0, 0), "onnxscript": (2, 8)}
LEAST = {"protobuf": (4, 25), "polygraphy": (0, 50)}

# Embedded Pythons do not put a script's folder on the path.
sys.path.insert(0, str(PACK))


def missing_package(cuda_version: str | None) -> str | None:
    """A TensorRT that is already there is kept. A PyTorch without CUDA gets ONNX Runtime."""
    from trt_builder.backends import tensorrt_library

    if cuda_version is None:
        return None if importlib.util.find_spec("onnxruntime") else "onnxruntime"
    return None if tensorrt_library.installed() else tensorrt_library.requirement(cuda_version)


def missing_for_builds() -> list[str]:
    """Nothing if the host's own packages will do, or else all that the builds' own folder must hold."""
    needed = [name for name, from_torch in FOR_BUILDS.items() if release("torch") >= from_torch]
    if OWN_PACKAGES.is_dir():
        return [] if all((OWN_PACKAGES / name).is_dir() for name in needed) else needed
    recent = all(release(name) >= least for name, least in LEAST.items())
    return [] if recent and all(map(importlib.util.find_spec, needed)) else needed


def release(package: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def cuda_of(torch_folder: Path) -> str | None:
    found = re.search(r"^cuda\b[^=]*= *['\"]([\d.]+)", (torch_folder / "version.py").read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


def pinned_versions() -> str:
    """What the host has installed, as constraints, so that pip changes none of it."""
    names = {package.metadata["Name"] for package in metadata.distributions() if package.metadata["Name"]}
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(names))


def pip_install(packages: list[str], constraints: str, *options: str) -> None:
    print(f"TRT Builder: installing {', '.join(packages)}.", flush=True)
    with TemporaryDirectory() as folder:
        file = Path(folder, "constraints.txt")
        file.write_text(constraints, encoding="utf-8")
        subprocess.check_call([sys.executable, "-m", "pip", "install", "--constraint", str(file), *options, *packages])
    importlib.invalidate_caches()


def install_for_builds(packages: list[str]) -> None:
    """The folder appears whole or not at all."""
    partial = OWN_PACKAGES.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    pip_install(packages, f"numpy=={metadata.version('numpy')}\n", "--no-warn-conflicts", "--target", str(partial))
    for copy in partial.glob("numpy*"):  # The host's PyTorch is built for the host's.
        shutil.rmtree(copy)
    shutil.rmtree(OWN_PACKAGES, ignore_errors=True)
    partial.rename(OWN_PACKAGES)


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding may lack the letters of a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        print(f"TRT Builder: {sys.executable} has no PyTorch. Run install.py with the Python that runs the host.")
        return 1
    try:
        if small := [name for name in FOR_THE_HOST if not importlib.util.find_spec(name)]:
            pip_install(small, pinned_versions())
        if for_builds := missing_for_builds():
            install_for_builds(for_builds)
        if backend := missing_package(cuda_of(Path(torch.origin).parent)):
            pip_install([backend], pinned_versions())
    except (subprocess.CalledProcessError, OSError) as error:
        cause = f"{error}." if isinstance(error, OSError) else "pip says why above."
        print(f'TRT Builder: the install did not finish: {cause} Then run: "{sys.executable}" "{PACK / "install.py"}"')
        return 1
    if not (small or for_builds or backend):
        print("TRT Builder: nothing to install.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
