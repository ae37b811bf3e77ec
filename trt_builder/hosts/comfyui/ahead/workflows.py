"""Reading a workflow's file."""

import json
from pathlib import Path
from typing import Any

from ....core.errors import TRTBuilderError
from ....core.file_kinds import failed_download

_EXPORT = "Open the workflow in ComfyUI, and save it with File > Export (API)."


def read_request(path: Path) -> dict[str, Any]:
    """Return the body for ComfyUI's /prompt. The file holds a workflow in API format, or such a body."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TRTBuilderError(f"{path.name} cannot be read ({error.strerror}). Name a workflow's file.") from error
    try:
        given = json.loads(data)
    except UnicodeDecodeError as error:
        raise TRTBuilderError(f"{path.name} is not in UTF-8. Save it with that encoding.") from error
    except (ValueError, RecursionError) as error:
        problem = failed_download(data) or f"is not valid JSON ({error}). {_EXPORT}"
        raise TRTBuilderError(f"{path.name} {problem}") from error
    if _is_a_prompt(given):
        return {"prompt": given}
    if isinstance(given, dict) and _is_a_prompt(given.get("prompt")):
        return {key: given[key] for key in given.keys() & {"prompt", "extra_data"}}
    if isinstance(given, dict) and isinstance(given.get("nodes"), list):
        raise TRTBuilderError(f"{path.name} is in the editor's format, which only a browser can run. {_EXPORT}")
    raise TRTBuilderError(f"{path.name} is JSON, but neither a workflow in API format nor a checkpoint. {_EXPORT}")


def _is_a_prompt(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(node, dict) and "class_type" in node for node in value.values())
