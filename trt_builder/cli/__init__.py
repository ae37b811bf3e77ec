"""The `trt-builder` command."""

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__, backends
from ..bench import options as bench_options
from ..core.errors import summary
from ..core.names import canonical
from ..core.records import to_json
from ..service.listing import as_text, listing
from . import arguments as shared
from . import build, export, generate, quantize, rebuild, ui


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding may lack the letters of a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if words[:1] == ["build"] and "--" in words else len(words)
    options = _parser().parse_args(words[:end], argparse.Namespace(host_flags=words[end + 1 :]))
    try:
        # Standard output carries the result alone, whatever a library prints.
        with contextlib.redirect_stdout(sys.stderr):
            data, text = options.command(options)
    except KeyboardInterrupt:
        print("trt-builder: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if options.traceback:
            raise
        print(f"trt-builder: {summary(error)}", file=sys.stderr)
        return 1
    print(to_json(data, indent=2) if options.json else text)
    return int(isinstance(data, dict) and data.get("ok") is False)


def _demo(options: argparse.Namespace) -> tuple[Any, str]:
    print("Making a small UNet, exporting its blocks and building an engine. This takes about a minute.")
    from .demo import run_demo

    result = run_demo(options.backend)
    return result, str(result)


def _list(options: argparse.Namespace) -> tuple[Any, str]:
    found = listing(shared.store_of(options), options.choices or options.json)
    return found, as_text(found, options.choices)


def _verify(options: argparse.Namespace) -> tuple[Any, str]:
    from ..hosts.targets import default_device
    from ..service import verify

    found = verify.verify(shared.store_of(options), default_device())
    return found, verify.as_text(found)


def _graphs(options: argparse.Namespace) -> tuple[Any, str]:
    from ..service.graphs import graphs_of

    found = graphs_of(shared.store_of(options), options.engine)
    return found, "\n".join(each["text"] for each in found)


def _remove(options: argparse.Namespace) -> tuple[Any, str]:
    shared.store_of(options).remove(options.engine)
    return {"removed": options.engine}, f"Removed {options.engine}."


def _bench(options: argparse.Namespace) -> tuple[Any, str]:
    from ..bench.run import run_bench, run_store_bench
    from ..bench.table import as_table

    if options.engines is not None:
        result = run_store_bench(options.engines, options.rounds)
        return result, "\n".join(f"{name}: {value}" for name, value in result.items())
    result = run_bench(bench_options.from_arguments(options))
    return result, as_table(result)


def _doctor(options: argparse.Namespace) -> tuple[Any, str]:
    from ..hosts.comfyui import private_api
    from ..hosts.targets import default_device

    store = shared.store_of(options)
    from ..service.doctor import examine, verdict  # It imports torch, whose allocator ComfyUI has to pick first.

    findings = examine(store, default_device()) + ([private_api.finding()] if options.comfyui else [])
    return {"ok": all(each.ok for each in findings), "findings": findings}, "\n".join(
        [verdict(findings), *map(str, findings)]
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trt-builder", description="TensorRT engines for diffusion models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.add_argument("--traceback", action="store_true", help="show where an error came from")
        subparser.set_defaults(command=command)
        return subparser

    demo = add("demo", _demo, "build an engine for a small seeded UNet, and run it beside PyTorch")
    demo.add_argument("--backend", type=canonical, choices=backends.NAMES, default=backends.AUTO)
    show = add("list", _list, "list the engines in the store")
    show.add_argument("--choices", action="store_true", help="show how each part runs, and its timings")
    remove = add("remove", _remove, "delete an engine, and the files that no other engine uses")
    remove.add_argument("engine", help="its name, as `list` shows it")
    graphs = add("graphs", _graphs, "print the FX graphs of an engine's blocks")
    graphs.add_argument("engine", help="its name, as `list` shows it")
    verify = add("verify", _verify, "check each engine's files, and whether it suits this machine")
    doctor = add("doctor", _doctor, "check the card, TensorRT and the store, and try a build")
    shared.add_comfyui(doctor, "also check this ComfyUI, and take its store")
    for subparser in (show, remove, graphs, verify, doctor):
        shared.add_store(subparser)
    for module in (build, rebuild, generate, quantize, export, ui):
        name = module.__name__.rpartition(".")[2]
        module.add_arguments(add(name, module.run, module.PURPOSE))
    bench_options.add_arguments(add("bench", _bench, "time a full-size model in a host, beside its baselines"))
    return parser
