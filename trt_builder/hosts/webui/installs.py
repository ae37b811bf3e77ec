"""Finding a WebUI, a Forge or a Forge Neo on disk: for the benchmark and the tests."""

import os
from pathlib import Path

from ...core.errors import TRTBuilderError

VARIABLES = {"webui": "WEBUI_PATH", "forge": "FORGE_PATH", "neo": "FORGE_NEO_PATH"}

_MARKS = {"webui": "repositories/stable-diffusion-stability-ai/ldm", "forge": "backend/nn/unet.py"}
_MARKS |= {"neo": "modules_forge/packages"}
_ENCLOSING = Path(__file__).parents[3].parent.parent


def find_install(host: str) -> Path | None:
    """Return the folder that its variable names, else the install that encloses the pack."""
    if named := os.environ.get(VARIABLES[host]):
        if not Path(named, _MARKS[host]).exists():
            raise TRTBuilderError(f"{VARIABLES[host]} is {named}, which has no {_MARKS[host]}. Name the host's folder.")
        return Path(named).absolute()
    return _ENCLOSING if kind_of(_ENCLOSING) == host else None


def kind_of(folder: Path) -> str | None:
    """Return which host lies in a folder. Neo has Forge's mark too."""
    return next((host for host in reversed(_MARKS) if (folder / _MARKS[host]).exists()), None)
