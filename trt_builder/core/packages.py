"""Which packages this Python has, and the commands that add them. Nothing here needs any of them."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib import metadata, util


def is_importable(name: str) -> bool:
    """Tell whether a package is there, and is no stub that another pack has put in its place."""
    try:
        return util.find_spec(name) is not None
    except ValueError:
        return False


def release(package: str) -> tuple[int, ...]:
    """Return a package's major and minor release, or nothing if it is absent."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def has_pip() -> bool:
    """Tell whether to use pip. A search for its module would make setuptools withdraw distutils from Inductor."""
    return bool(release("pip")) or not (is_importable("uv") or shutil.which("uv"))


def pip(action: str, *arguments: str) -> list[str]:
    """Return a command of pip's for this Python. One that uv has made has no pip."""
    if has_pip():
        return [sys.executable, "-m", "pip", action, *["-y"] * (action == "uninstall"), *arguments]
    uv = [sys.executable, "-m", "uv"] if is_importable("uv") else ["uv"]
    return [*uv, "pip", action, "--python", sys.executable, *arguments]


def as_typed(command: Sequence[str]) -> str:
    """Quote a command for a POSIX shell, or for both cmd and PowerShell."""
    if sys.platform != "win32":
        return shlex.join(command)
    # PowerShell takes a line that starts with a quote for text, so only the names within the program's path get them.
    program = "\\".join(map(_quoted, command[0].split("\\")))
    return " ".join([program, *map(_quoted, command[1:])])


def python_command(arguments: str) -> str:
    return f"{as_typed([sys.executable])} {arguments}"


def install_command(package: str) -> str:
    return as_typed(pip("install", *package.split()))


def _quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w.:=*/\\+-]*", word) else f'"{word}"'
