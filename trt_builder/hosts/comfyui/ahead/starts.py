"""Starting ComfyUI again and again, until one start has had nothing to build. That start is the proof."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....core.errors import BuildFailed, TRTBuilderError
from ....service.process import end_process, python_options

MAX_STARTS = 8
_LAUNCH = Path(__file__).with_name("launch.py")
_LINES_SHOWN = 15

Show = Callable[[dict[str, Any]], None]


def build_ahead(
    root: Path, flags: Sequence[str], environment: Mapping[str, str], requests: dict[str, Any], tune: bool, show: Show
) -> dict[str, Any]:
    """Return what a new process runs each workflow's stages on. `show` gets each message on the way."""
    order: dict[str, Any] = {"requests": requests, "tune": tune, "tuned": []}
    for start in range(1, MAX_STARTS + 1):
        show({"start": start})
        result = _one_start(root, flags, environment, order, show)
        order["tuned"] += result.pop("tuned")
        if not (changed := result.pop("changed")):
            return result | {"starts": start}
    raise BuildFailed(
        f"After {MAX_STARTS} starts, each run still orders a build ({', '.join(changed)}). "
        "A node may call the model in another way each time: fix its random choices, or take it out."
    )


def _one_start(
    root: Path, flags: Sequence[str], environment: Mapping[str, str], order: dict[str, Any], show: Show
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="trt-builder-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "order.json").write_text(json.dumps(order))
        # A server that runs from the same folder holds its database, and each start empties the temporary folder.
        own = "--temp-directory", name, "--database-url", "sqlite:///:memory:"
        command: list[Any] = [sys.executable, *python_options(), _LAUNCH, folder / "order.json", root / "main.py"]
        command += ["--output-directory", folder / "output", *flags, *own]
        with (folder / "log").open("wb") as log:
            child: Any = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
        try:
            for line in child.stdout:
                message: dict[str, Any] = {}
                with suppress(ValueError):  # Other packs may print anything as they load.
                    message = json.loads(line) if line.startswith(b'{"') else {}
                if "error" in message:
                    raise TRTBuilderError(message["error"])
                if "result" in message:
                    return message["result"]
                show(message)
            code = child.wait()
        finally:
            end_process(child)
            child.stdout.close()
        written = (folder / "log").read_text("utf-8", "replace").strip().splitlines()[-_LINES_SHOWN:]
        show({"log": "\n".join(written)})
        raise TRTBuilderError(
            f"ComfyUI ended with exit code {code}, after the lines above. Check its flags, and use its Python."
        )
