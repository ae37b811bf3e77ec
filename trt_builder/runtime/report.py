"""What ran during one image."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..backends import HOPPER_FAULT, TENSORRT, has_hopper_fault
from ..core.precisions import PRECISIONS
from ..core.reasons import Code, Reason
from ..store.manifest import PYTORCH, Manifest, vram_cost
from .executor import Outcome


@dataclass
class Report:
    engines: Counter[str] = field(default_factory=Counter)
    """Network calls that ran on each engine."""
    fallbacks: Counter[Reason] = field(default_factory=Counter)
    """Network calls that ran in PyTorch, by reason."""
    plan_runs: int = 0
    replays: int = 0
    """Engine calls that were one CUDA graph."""
    speedups: dict[str, float] = field(default_factory=dict)
    """Of each tuned engine, as the tuner measured it."""
    remarks: list[Reason] = field(default_factory=list)
    ms: dict[str, float] = field(default_factory=dict)
    controlnets: list["Report"] = field(default_factory=list)
    vae: list["Report"] = field(default_factory=list)
    """In diffusers, of the decoder and then the encoder, if they ran."""
    streamed: int = 0
    """Runs of blocks whose weights were first brought to the card."""
    block_replays: int = 0
    """Runs of blocks, or of pieces of a UNet's, that were each one CUDA graph."""
    reused: int = 0
    """Calls of blocks that depend on the prompt alone, and so took their result from an earlier step."""
    text_encoder_replays: int = 0
    """In diffusers, runs of the text encoders' layers as CUDA graphs."""
    left_out: int = 0
    """Runs of blocks in PyTorch, within calls on an engine."""
    eager_work: dict[Reason, list[str]] = field(default_factory=dict)
    """What ran in PyTorch within the blocks that were on the engine, by reason."""

    @property
    def pytorch(self) -> Counter[str]:
        """The network calls that ran in PyTorch, by their reasons' sentences."""
        return Counter({reason.sentence: count for reason, count in self.fallbacks.items()})

    @property
    def notes(self) -> list[str]:
        return [remark.sentence for remark in self.remarks]

    @property
    def within_blocks(self) -> dict[str, list[str]]:
        return {str(reason): work for reason, work in self.eager_work.items()}

    @property
    def reasons(self) -> set[Reason]:
        """The reasons and remarks, with those that they hold."""
        return {part for reason in (*self.fallbacks, *self.remarks, *self.eager_work) for part in reason.parts}

    @property
    def codes(self) -> set[Code]:
        return {reason.code for reason in self.reasons}

    @property
    def tensorrt_share(self) -> float:
        """The share of the blocks' time that was spent in TensorRT, by the engines' own timings."""
        return self.ms.get(TENSORRT, 0.0) / (sum(self.ms.values()) or 1.0)

    @property
    def plan_share(self) -> float:
        """The same for all plans, our kernels and tuned attentions. Call-outs and blocks left out have no timings."""
        return 1 - self.ms.get(PYTORCH, 0.0) / total if (total := sum(self.ms.values())) else 0.0

    def add(self, engine: Manifest, outcome: Outcome, whole: bool) -> None:
        """Count one call of the network, which was one segment or many."""
        tally, precision = outcome.tally, PRECISIONS[engine.spec.precision]
        self.engines[engine.name] += 1
        self.plan_runs += tally.plan_runs
        self.streamed += outcome.streamed
        self.reused += outcome.reused
        self.left_out += outcome.left_out.total()
        self.replays += outcome.replays * whole
        self.block_replays += outcome.replays * (not whole)
        for tactic, ms in tally.ms.items():
            self.ms[tactic] = self.ms.get(tactic, 0.0) + ms
        if engine.speedup:
            self.speedups[engine.name] = engine.speedup
        self._add_within(tally.in_pytorch)
        remarks = [left_out(count, reason) for reason, count in outcome.left_out.most_common()]
        remarks += sorted(outcome.remarks | tally.remarks, key=str)
        if not (tally.plan_runs or outcome.reused):
            remarks.append(Code.GRAPH_ONLY())
        if tally.runs[TENSORRT] and has_hopper_fault(engine.spec.environment):
            remarks.append(Code.HOPPER_FAULT(HOPPER_FAULT))
        if precision.is_lossy:
            caveat = Code.LOSSY(f"{precision.call_limit:.0%}")
            remarks.append(cost.then(caveat) if (cost := vram_cost(engine)) else caveat)
        for remark in remarks:
            self.remark(remark)

    def joined(self, other: "Report") -> "Report":
        """Return the sum with the report of another pass, or of a network that took some of the steps."""
        sums: Any = {name: value + vars(other)[name] for name, value in vars(self).items() if type(value) is not dict}
        ms = {name: self.ms.get(name, 0.0) + other.ms.get(name, 0.0) for name in self.ms | other.ms}
        remarks = list(dict.fromkeys(sums["remarks"]))
        both = Report(**sums | {"ms": ms, "speedups": self.speedups | other.speedups, "remarks": remarks})
        both._add_within((why, x) for each in (self, other) for why, some in each.eager_work.items() for x in some)
        return both

    def said_of(self, reason: Reason) -> str:
        """Return the sentence for one of the reasons in `eager_work`."""
        first, *others = self.eager_work[reason]
        more = f" and {others[0] if len(others) == 1 else f'{len(others)} more'}" if others else ""
        return f"Within the blocks, {first}{more} stayed in PyTorch: {reason}."

    def _add_within(self, found: Iterable[tuple[Reason, str]]) -> None:
        for reason, what in sorted(found, key=lambda each: (each[0].code.name, each[1])):
            if what not in self.eager_work.setdefault(reason, []):
                self.eager_work[reason].append(what)

    def remark(self, remark: Reason) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)

    def __str__(self) -> str:
        lines = []
        for name, count in self.engines.items():
            tuned = f", its blocks {self.speedups[name]:.2f}x as fast as PyTorch's" if name in self.speedups else ""
            lines.append(f"Engine {name}: {_calls(count)}{tuned}.")
        if self.tensorrt_share:
            lines.append(f"TensorRT was chosen for {self.tensorrt_share:.0%} of the engine's time.")
        lines += [f"PyTorch: {_calls(count)}. {reason}" for reason, count in self.pytorch.items()]
        lines += ["Some weights were brought to the card block by block."] * bool(self.streamed) + self.notes
        lines += map(self.said_of, self.eager_work)
        lines += [f"ControlNet: {report}".replace("\n", " ") for report in self.controlnets]
        lines += [f"VAE: {report}".replace("\n", " ") for report in self.vae]
        return "\n".join(lines) or "Nothing has run yet."


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def left_out(blocks: int, reason: Reason) -> Reason:
    return Code.LEFT_OUT(f"{blocks} block{'s' * (blocks != 1)}", reason)
