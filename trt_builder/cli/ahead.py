"""`trt-builder build`, for workflows."""

import argparse
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import backends
from ..core.precisions import DEFAULT_PRECISION
from ..hosts.comfyui.ahead.starts import build_ahead
from ..hosts.comfyui.ahead.workflows import read_request
from ..hosts.comfyui.headless import checked_root, find_comfyui
from ..hosts.comfyui.switch.setting import VARIABLE
from . import arguments
from .bars import Bars


def run(options: argparse.Namespace, paths: list[Path]) -> tuple[Any, str]:
    names = [path.name for path in paths]
    requests = {path.name if names.count(path.name) == 1 else str(path): read_request(path) for path in paths}
    root, started = options.comfyui or find_comfyui(), time.perf_counter()
    given = options.size, options.batch_size, options.config, options.dtype
    mistakes: dict[str, object] = {
        "A workflow has its own sizes, and its nodes choose the rest. Leave out --size, --batch-size, --config, "
        "--dtype, --backend and --precision.": any(given)
        or (options.backend, options.precision) != (backends.AUTO, DEFAULT_PRECISION),
        "A workflow needs ComfyUI. Name its folder with --comfyui, and use its Python.": root is None,
    }
    arguments.raise_first(mistakes)
    root, cpu = checked_root(root), options.cpu or "--cpu" in options.host_flags  # type: ignore[arg-type]
    if not cpu:
        import torch

        arguments.require_a_card(torch.cuda.is_available())
    store = {"TRT_BUILDER_HOME": str(options.store.absolute())} if options.store else {}
    with closing(Bars()) as bars:

        def show(message: dict[str, Any]) -> None:
            match message:
                case {"job": job, "stage": stage, "progress": progress}:
                    bars.show(job, stage, progress)
                case {"start": number}:
                    bars.say("Starting ComfyUI" + " anew, to see what a new process runs" * (number > 1))
                case {"running": name}:
                    bars.say(f"Running {name}")
                case {"log": text}:
                    bars.say(text)

        flags = [*options.host_flags, *["--cpu"] * cpu]
        result = build_ahead(root, flags, os.environ | store, requests, options.tune, show)
    problems = [x for name, rows in result["workflows"].items() if (x := _problem(name, rows, options.allow_pytorch))]
    result |= {"ok": not problems, "seconds": round(time.perf_counter() - started, 1)}
    lines = [line for name, rows in result["workflows"].items() for line in (f"{name}:", *map(_line, rows))]
    lines += problems or [f"Ready, in {result['store']}." + " These engines serve only the CPU." * cpu]
    needed = [f"{VARIABLE}=1"] * (not result["switch_is_on"]) + [f"{name} set to that folder" for name in store]
    lines += [f"Start the server with {' and '.join(needed)}."] * bool(needed and not problems)
    return result, "\n".join(lines)


def _problem(name: str, rows: list[dict[str, Any]], allow_pytorch: bool) -> str | None:
    if not any(row["on_engines"] for row in rows):
        return f"Not ready: no stage of {name} runs on an engine."
    if allow_pytorch or all(row["on_engines"] or row["gains_nothing"] for row in rows):
        return None
    return f"Not ready: a stage of {name} stays in PyTorch. To accept that, add --allow-pytorch."


def _line(row: dict[str, Any]) -> str:
    engines = ", ".join(name + (f" ({gain:.2f}x)" if gain else " (not tuned)") for name, gain in row["engines"].items())
    if row["on_engines"]:
        state = f"on {engines}"
    else:
        state = "partly in PyTorch" if engines else "in PyTorch"
        state += ", as an engine gains nothing" * row["gains_nothing"]
    return " ".join([f"  {row['network']}, at node {row['node']} ({row['class_type']}): {state}.", *row["notes"]])
