"""What each network of a workflow has run on, whatever its kind."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ....core.host import Architecture
from ....core.reasons import Code
from ....runtime.accelerator import Accelerator
from ....runtime.report import Report
from ..panel import status
from ..prompt_graph import Prompt, class_of, inputs_of
from ..switch.prompts import INSERTED, SOURCE

_MEASURED = {Code.ENGINE_SLOWER, Code.ON_TRIAL}


class Stages:
    """Collects every accelerator's reports, and what each loader has passed through."""

    def __init__(self) -> None:
        self._reports: dict[tuple[str, int], tuple[Architecture, list[Report]]] = {}
        self._passed: dict[str, str] = {}

    @classmethod
    def watch(cls) -> "Stages":
        """Return the one that collects them for the rest of this process."""
        stages = cls()

        @functools.wraps(theirs := Accelerator.next_image)
        def next_image(accelerator: Accelerator) -> None:
            theirs(accelerator)
            key, architecture = (_running_node(), id(accelerator)), accelerator.selector.target.architecture
            stages._reports.setdefault(key, (architecture, []))[1].append(accelerator.report)

        def note(record: logging.LogRecord) -> bool:
            if record.funcName == status.passing_through.__name__:
                stages._passed[_running_node()] = record.getMessage().removeprefix("TRT Builder: ")
            return True

        Accelerator.next_image = next_image  # type: ignore[method-assign, assignment]
        status.log.setLevel(logging.INFO)
        status.log.addFilter(note)
        return stages

    def take(self) -> "Stages":
        """Return what has been collected, and start anew."""
        taken = Stages()
        taken._reports, taken._passed, self._reports, self._passed = self._reports, self._passed, {}, {}
        return taken

    def rows(self, prompt: Prompt, unsupported: Mapping[str, str]) -> list[dict[str, Any]]:
        """Return a row for each stage. `unsupported` has why a build was refused, by the id of its architecture."""
        controlnets = {
            id(x): (node, x)
            for (node, _), (_, own) in self._reports.items()
            for report in own
            for x in report.controlnets
        }
        rows = []
        for (node, _), (architecture, own) in self._reports.items():
            held = [controlnets.pop(id(report), None) for report in own]
            network = "ControlNet" if any(held) else architecture.label
            rows.append(
                _row(prompt, node, network, functools.reduce(Report.joined, own), unsupported.get(architecture.id))
            )
        rows += [_row(prompt, node, "ControlNet", report) for node, report in controlnets.values()]
        for node, why in self._passed.items():
            kind = next((kind for kind, name in INSERTED.items() if name == class_of(prompt.get(node))), None)
            source = inputs_of(prompt[node])[SOURCE][0] if kind else node
            rows.append(_row(prompt, source, kind or "Its network", Report(), why))
        return [row for row in rows if row["engines"] or row["notes"]]


def _row(prompt: Prompt, node: str, network: str, report: Report, refusal: str | None = None) -> dict[str, Any]:
    measured = bool(report.fallbacks) and all(reason.codes & _MEASURED for reason in report.fallbacks)
    return {
        "node": node,
        "class_type": class_of(prompt.get(node)),
        "network": network,
        "on_engines": bool(report.engines) and all(Code.ON_TRIAL in x.codes for x in report.fallbacks),
        "gains_nothing": measured,
        "engines": {name: report.speedups.get(name) for name in report.engines},
        "notes": [refusal] if refusal else [*report.pytorch, *report.notes],
    }


def _running_node() -> str:
    from comfy_execution.utils import get_executing_context

    return getattr(get_executing_context(), "node_id", "")
