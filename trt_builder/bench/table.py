"""The benchmark's result as text."""

from typing import Any

_TABLES = {"with_refiner": "With the refiner:", "decode": "Decoding:", "to_pixels": "To pixels:"}
_FIGURES = {
    "latent_error": "Final latent error",
    "first_step_s": "Empty store to first accelerated step (s)",
    "further_size_s": "A further size (s)",
    "new_prompt_overhead": "First image with a new prompt length, over the second",
    "engine_ready_s": "After a restart, engine ready (s)",
    "loading_ahead_s": "Loading plans in the background before that (s)",
    "restart_overhead_s": "The first image after a restart, over stock's (s)",
    "loader_node_s": "The loader node (s)",
    "ram_above_stock_gib": "RAM above stock (GiB)",
    "engine_mb": "Engine on disk (MB)",
    "vram_above_stock_gib": "Peak VRAM above stock (GiB)",
    "unfused_lora_over_plain": "An image with a LoRA that is not fused, over one without",
    "network_call_ms": "One network call alone (ms)",
    "sampler_step_ms": "One step in the sampler (ms)",
    "share_of_arithmetic_limit": "Share of the arithmetic limit",
}


def as_table(result: dict[str, Any]) -> str:
    if "day" in result:
        return "\n".join(_day(name, row) for name, row in result["day"].items())
    if "stage" in result:
        uses = result["stage"].items()
        return "\n".join(line for name, row in uses for line in (f"{name}:", *_rows(row["ways"]), row["report"]))
    if wait := result.get("whole_wait"):
        return "\n".join(["From a new prompt to pixels:", *_rows(wait["ways"]), *wait["reports"].values()])
    options, ways = result["options"], result["ways"]
    lines = [
        f"{options.arch}, {options.batch_size} x {options.width}x{options.height}, {options.steps} steps, "
        f"on {result['device']} with {result['library']}",
        f"{'way':<24}{'ms an image':>12}{'spread':>18}{'on the card':>13}{'x stock':>9}{'error':>9}",
    ]
    lines += _rows(ways)
    for key, title in _TABLES.items():
        lines += [title, *_rows(result[key]["ways"])] if key in result else []
    if "small_card" in result:
        lines += [f"With {options.vram:g} GiB:", *_rows(result["small_card"]["ways"])]
    for name, row in result.get("workflows", {}).items():
        times = f"{row['ours']['image_ms']:.1f} ms against stock's {row['stock']['image_ms']:.1f}"
        lines.append(f"{name}: {times}, {row['speedup_vs_stock']:.2f}x, error {row['ours']['latent_error']:.4f}")
    lines += [f"{way} was left out. {reason}" for way, reason in result.get("skipped", {}).items()]
    lines += [f"{label}: {result[key]:.3g}" for key, label in _FIGURES.items() if result.get(key) is not None]
    return "\n".join(lines)


def _day(name: str, row: dict[str, Any]) -> str:
    ours, times = row["ours"], f"{row['ours']['total_s']:.1f} s against stock's {row['stock']['total_s']:.1f}"
    share = f"{ours['images_on_engines']} of {len(ours['images_ms'])} images on engines"
    return f"{name}: {times}, {row['speedup_vs_stock']:.2f}x, {share}, error {ours['latent_error']:.4f}"


def _rows(ways: dict[str, Any]) -> list[str]:
    lines = []
    for way, row in ways.items():
        spread = f"{row['min_ms']:.0f}-{row['max_ms']:.0f}"
        speedup = ways["stock"]["image_ms"] / row["image_ms"]
        times = f"{row['image_ms']:>12.1f}{spread:>18}{row.get('card_ms', ''):>13}"
        lines.append(f"{way:<24}{times}{speedup:>9.2f}{row['latent_error']:>9.4f}")
    return lines
