"""Whether Triton is there, and has what it needs to launch kernels. It is never imported for that."""

import functools
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from .packages import install_command, is_importable, release

FIRST_TORCH = 2, 8
"""The first whose Triton, 3.4, has the tensor descriptors that our matrix products use."""
_FOR_TORCH = {(2, 8): "3.4", (2, 9): "3.5", (2, 10): "3.6", (2, 11): "3.6", (2, 12): "3.7", (2, 13): "3.7"}
_FOR_TORCH |= {(2, 14): "3.8", (2, 15): "3.9", (2, 16): "3.9"}
_LAST_TORCH_ON_WINDOWS = 2, 14
"""The last whose Triton is known to be published there. It comes out some time after each PyTorch."""


@functools.cache
def is_installed() -> bool:
    """Tell whether Triton 3.4 or later is installed."""
    triton = find_spec("triton") if is_importable("triton") else None
    folders = (triton.submodule_search_locations or ()) if triton else ()
    return any(os.path.exists(os.path.join(folder, "tools", "tensor_descriptor.py")) for folder in folders)


def use_pytorchs_assembler() -> None:
    """Give Triton the ptxas that PyTorch brings, as Inductor does at its first compilation.

    Triton's cache goes by the ptxas that a process met first. Else the host's and the tuner's may differ.
    """
    torch = find_spec("torch")
    if torch and torch.origin and (ptxas := shutil.which("ptxas", path=Path(torch.origin).with_name("bin"))):
        os.environ.setdefault("TRITON_PTXAS_PATH", ptxas)


def package() -> str:
    return "triton-windows" if sys.platform == "win32" else "triton"


def requirement() -> str | None:
    """Return the Triton that this PyTorch was made with, or None if that is too old, or is not known."""
    wanted = _FOR_TORCH.get(release("torch"))  # type: ignore[arg-type]
    return wanted and f"{package()}=={wanted}.*"


def may_be_unpublished() -> bool:
    """Tell whether this is Windows, with a PyTorch for which no Triton is known to exist."""
    return sys.platform == "win32" and release("torch") > _LAST_TORCH_ON_WINDOWS


def reinstall() -> str:
    command = (wanted := requirement()) and install_command(f"--force-reinstall --no-deps {wanted}")
    if may_be_unpublished():
        older = ".".join(map(str, _LAST_TORCH_ON_WINDOWS))
        later = f" Or, once it is out, run: {command}" if command else ""
        return f"Windows may have none for this PyTorch yet. Install PyTorch {older}, and run install.py again.{later}"
    if command:
        return f"Run: {command}"
    if release("torch") < FIRST_TORCH:
        return "Update PyTorch to 2.8 or later."
    return f"Install the {package()} that is made for this PyTorch."


def remedy() -> str:
    """Return the advice for a Triton that lacks nothing and fails. On Windows its compiler needs plain paths."""
    if sys.platform == "win32" and sys.prefix.encode("mbcs", "replace").decode("mbcs") != sys.prefix:
        return f"Its compiler cannot read some letters of {sys.prefix}. Rename those folders with English letters."
    return reinstall()


@functools.cache
def problem() -> str | None:
    """Return what keeps Triton from running, with its remedy. It compiles its launchers as C modules of Python."""
    if not is_installed():
        return f"Triton 3.4 or later is not installed. {reinstall()}"
    include, version = Path(sysconfig.get_path("include")), sysconfig.get_python_version()
    if sys.platform == "win32":  # It brings a C compiler there.
        library = Path(sys.base_exec_prefix, "libs", f"python{version.replace('.', '')}.lib")
        if (include / "Python.h").is_file() and library.is_file():
            return None
        return (
            f"Triton needs two folders that this Python lacks. Install Python {version} from python.org, "
            f"copy its include and libs folders into {sys.base_exec_prefix}, and restart."
        )
    if not (include / "Python.h").is_file():
        return f"Triton needs Python's headers. Install your system's python{version}-dev, and restart."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, and restart."
    return None


@functools.cache
def in_use() -> str | None:
    """Return Triton's name and release, if nothing is known to be in its way."""
    return None if problem() else f"triton {'.'.join(map(str, release(package())))}".strip()
