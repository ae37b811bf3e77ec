"""`trt-builder graphs`: an engine's traces as text."""

from typing import Any

from ..core.errors import NoEngineFits, TRTBuilderError
from ..core.reasons import Reason
from ..graph.block import block_graph
from ..graph.printing import readable
from ..store import Store
from ..store.manifest import NEEDS_REBUILD, Trace


def graphs_of(store: Store, name: str) -> list[dict[str, Any]]:
    if name not in store.names():
        raise NoEngineFits(f"There is no engine named {name!r} in {store.home}. Pick one from the list.")
    engine = store.open(name)
    if not engine.spec.traced:
        raise TRTBuilderError(f"{name} has no graphs: a UNet's parts are cut by hand. `list --choices` shows them.")
    if engine.is_outdated:
        raise TRTBuilderError(f"Another release has made the graphs of {name}. {NEEDS_REBUILD}")
    return [{"block": trace.block, "text": _text(trace)} for trace in engine.traces if trace.is_readable]


def _text(trace: Trace) -> str:
    example, reason = trace.example, Reason.load(trace.reason)
    lines = [f"# Block: {trace.block or 'unknown'}", f"# Options read: {', '.join(example.options) or 'none'}"]
    lines += [f"# Setting: {key} = {value or 'absent'}" for key, value in example.settings]
    return "\n".join([*lines, f"# No graph: {reason}\n" if reason else readable(block_graph(trace.graph))])
