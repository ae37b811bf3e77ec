"""`trt-builder list`: the store as data and as text."""

from typing import Any

from .. import backends
from ..core.errors import EngineError
from ..core.precisions import DEFAULT_PRECISION
from ..store import Manifest, Store, Summary
from ..store.manifest import NEEDS_REBUILD


def listing(store: Store, with_choices: bool = True) -> dict[str, Any]:
    """Return the store as data. Choices take a reading of every manifest."""
    store.require_readable(may_be_absent=True)
    engines, unreadable = store.summaries()
    rows = [_row(engine) for engine in engines]
    for row in rows if with_choices else ():
        row["choices"] = _choices(store.find(row["name"]))
    return {"store": str(store.home), "engines": rows, "unreadable": unreadable}


def problem_of(store: Store, engine: Summary, device: Any) -> str | None:
    """Return why an engine cannot be used on this machine, as of now."""
    try:
        store.require_intact(store.open(engine.name))
    except EngineError as error:
        return str(error)
    return backends.mismatch(engine.spec, device)


def speed_of(speedup: float | None) -> str:
    return f"blocks {speedup:.2f}x as fast as PyTorch's" if speedup else "not tuned"


def _row(engine: Summary) -> dict[str, Any]:
    spec = engine.spec
    return {
        "name": engine.name,
        "architecture": str(spec.architecture),
        "profile": spec.profile,
        "backend": spec.environment.backend,
        "precision": spec.precision,
        "fp8_bytes": engine.copy_bytes,
        "built_with": str(spec.environment),
        "plans": len(engine.plan_keys.split()),
        "bytes": engine.size,
        "relative_error": engine.error,
        "speedup": engine.speedup,
        "covers": spec.coverage,
        "needs_rebuild": engine.is_outdated,
    }


def _choices(engine: Manifest | None) -> list[dict[str, Any]]:
    return [
        {
            "block": c.block,
            "part": c.title,
            "exact": c.exact,
            "count": c.count,
            "way": c.tactic,
            "ms": c.timings,
            "rejected": c.rejected,
        }
        for c in (engine.choices if engine else ())
    ]


def as_text(found: dict[str, Any], with_choices: bool) -> str:
    lines = [f"Store: {found['store']}"]
    for row in found["engines"]:
        speed = speed_of(row["speedup"])
        lines += [
            "",
            row["name"],
            f"  {row['architecture']}: {row['covers']}",
            f"  {row['built_with']}",
            f"  {row['plans']} plans, {row['bytes'] / 1e6:.1f} MB, error {row['relative_error']:.1e}, {speed}",
        ]
        if row["needs_rebuild"]:
            lines.append(f"  {NEEDS_REBUILD}")
        if row["precision"] != DEFAULT_PRECISION:
            lines.append(f"  {row['precision'].upper()}, which takes {row['fp8_bytes'] / 2**20:,.0f} MiB more VRAM")
        for choice in row["choices"] if with_choices else ():
            times = ", ".join(
                f"{tactic} {ms:.3f}" for tactic, ms in sorted(choice["ms"].items(), key=lambda item: item[1])
            )
            what = f"{choice['count']} x {choice['part']} of {choice['block']}{'' if choice['exact'] else ', ranged'}"
            lines.append(f"    {what}: {choice['way']}" + (f" ({times} ms)" if times else ""))
            lines += [f"      not {tactic}: {cause}" for tactic, cause in choice["rejected"].items()]
    for name, problem in found["unreadable"].items():
        lines += ["", name, f"  Cannot be read. {problem}"]
    if not found["engines"] and not found["unreadable"]:
        lines.append("No engines. ComfyUI keeps its own in models/tensorrt: pass that folder with --store.")
    return "\n".join(lines)
