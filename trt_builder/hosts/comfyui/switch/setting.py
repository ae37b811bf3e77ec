"""Whether the switch is on. It holds for the whole server, so that prompts from the API follow it too."""

from pathlib import Path
from typing import Any

from ....core.errors import TRTBuilderError, summary
from ....core.settings import flag
from ....store.files import write_atomically
from ..private_api import SWITCH, problem

VARIABLE = "TRT_BUILDER_ALWAYS"
_SAVED = {b"on": True, b"off": False}


def state() -> dict[str, Any]:
    """Return whether it is `on`, whether the user has `chosen`, and what has it `fixed`, if anything."""
    try:
        forced = flag(VARIABLE)
    except TRTBuilderError as error:
        return {"on": False, "chosen": True, "fixed": str(error)}
    if cause := problem(SWITCH):
        return {"on": False, "chosen": True, "fixed": cause.sentence}
    if forced is not None:
        return {"on": forced, "chosen": True, "fixed": f"{VARIABLE} has turned it {'on' if forced else 'off'}."}
    saved = _SAVED.get(_file().read_bytes().strip()) if _file().is_file() else None
    return {"on": bool(saved), "chosen": saved is not None, "fixed": ""}


def turn(on: bool) -> dict[str, Any]:
    if fixed := state()["fixed"]:
        raise TRTBuilderError(f"The switch cannot be changed here. {fixed}")
    try:
        write_atomically(_file(), b"on" if on else b"off")
    except OSError as error:
        raise TRTBuilderError(
            f"The switch cannot be saved ({summary(error)}). Set {VARIABLE}={on:d} instead."
        ) from error
    return state()


def _file() -> Path:
    import folder_paths

    return Path(folder_paths.get_user_directory(), "trt_builder_switch")
