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
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

PACK = Path(__file__).absolute().parent
OWN_PACKAGES = PACK / ".packages" / str(sys.implementation.cache_tag)
"""For the build process alone: see trt_builder/compiler/process/launch.py."""

FOR_THE_HOST = ("filelock", "platformdirs", "psutil", "safetensors")
# PyTorch before 2.8 exports without onnxscript.
FOR_BUILDS = {"onnx": (0, 0), "polygraphy": (0, 0), "onnxscript": (2, 8)}
LEAST = {"protobuf": (4, 25), "polygraphy": (0, 50)}
SECONDS_BETWEEN_TRIES = 7 * 24 * 3600
"""For a package that may not be published yet."""

# Embedded Pythons do not put a script's folder on the path.
sys.path.insert(0, str(PACK))

from trt_builder.core import triton_setup  # noqa: E402
from trt_builder.core.packages import as_typed, has_pip, is_importable, pip, release  # noqa: E402


def missing_package(cuda_version: str | None) -> str | None:
    """Return the TensorRT-RTX to install, also beside a classic TensorRT. Without CUDA, that is ONNX Runtime."""
    from trt_builder.backends import tensorrt_library

    if cuda_version is None:
        return None if is_importable("onnxruntime") else "onnxruntime"
    wheel = tensorrt_library.requirement(cuda_version)
    return None if is_importable(tensorrt_library.RTX if "rtx" in wheel else tensorrt_library.CLASSIC) else wheel


def missing_triton(cuda_version: str | None) -> str | None:
    """Return the Triton to install on Windows. On Linux, PyTorch brings its own."""
    wanted = sys.platform == "win32" and cuda_version and not is_importable("triton")
    return triton_setup.requirement() if wanted else None


def missing_for_builds() -> list[str]:
    """Return all that the builds' own folder must hold, or nothing if the host's packages will do."""
    needed = [name for name, from_torch in FOR_BUILDS.items() if release("torch") >= from_torch]
    if OWN_PACKAGES.is_dir():
        return [] if all((OWN_PACKAGES / name).is_dir() for name in needed) else needed
    recent = all(release(name) >= least for name, least in LEAST.items())
    return [] if recent and all(map(is_importable, needed)) and release("protobuf") >= protobuf_for_onnx() else needed


def protobuf_for_onnx() -> tuple[int, ...]:
    """Return the least that the host's ONNX needs. A host that pins protobuf puts its own back at each launch."""
    wanted = release("onnx") and re.search(r"protobuf\W*>=(\d+)\.(\d+)", " ".join(metadata.requires("onnx") or ()))
    return tuple(map(int, wanted.groups())) if wanted else ()


def cuda_of(torch_folder: Path) -> str | None:
    found = re.search(r"^cuda\b[^=]*= *['\"]([\d.]+)", (torch_folder / "version.py").read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


def pinned_versions() -> str:
    """Return what the host has installed, as constraints, so that pip changes none of it."""
    names = {package.metadata["Name"] for package in metadata.distributions() if package.metadata["Name"]}
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(names))


def pip_install(packages: list[str], constraints: str, *options: str) -> None:
    print(f"TRT Builder: installing {', '.join(packages)}.", flush=True)
    with TemporaryDirectory() as folder:
        file = Path(folder, "constraints.txt")
        file.write_text(constraints, encoding="utf-8")
        # By its name alone, since uv splits this path at spaces.
        subprocess.check_call(pip("install", "--constraint", file.name, *options, *packages), cwd=folder)
    importlib.invalidate_caches()


def install_if_published(package: str) -> None:
    """Install a package that may not exist yet. A failure is remembered, so that it slows no launch for a while."""
    failed = OWN_PACKAGES.with_name(f"no-{package.rstrip('.*')}")
    if failed.exists() and time.time() - failed.stat().st_mtime < SECONDS_BETWEEN_TRIES:
        return
    try:
        pip_install([package], pinned_versions())
    except subprocess.CalledProcessError:
        with suppress(OSError):
            failed.parent.mkdir(exist_ok=True)
            failed.touch()


def install_for_builds(packages: list[str]) -> None:
    """Install packages into the builds' own folder, which appears whole or not at all."""
    partial = OWN_PACKAGES.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    options = *["--no-warn-conflicts"] * has_pip(), "--target", str(partial)
    pip_install(packages, f"numpy=={metadata.version('numpy')}\n", *options)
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
        if small := [name for name in FOR_THE_HOST if not is_importable(name)]:
            pip_install(small, pinned_versions())
        if for_builds := missing_for_builds():
            install_for_builds(for_builds)
        cuda = cuda_of(Path(torch.origin).parent)
        if backend := missing_package(cuda):
            pip_install([backend], pinned_versions())
        if (triton := missing_triton(cuda)) and triton_setup.may_be_unpublished():
            install_if_published(triton)
        elif triton:
            pip_install([triton], pinned_versions())
    except (subprocess.CalledProcessError, OSError) as error:
        cause = f"{error}." if isinstance(error, OSError) else "pip says why above."
        again = as_typed([sys.executable, str(PACK / "install.py")])
        print(f"TRT Builder: the install did not finish: {cause} Then run: {again}")
        return 1
    if not (small or for_builds or backend or triton):
        print("TRT Builder: nothing to install.")
    if cuda and (triton_setup.is_installed() or triton_setup.may_be_unpublished()) and triton_setup.problem():
        print(f"TRT Builder: engines are much slower without Triton, and have no 8 bits. {triton_setup.problem()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
