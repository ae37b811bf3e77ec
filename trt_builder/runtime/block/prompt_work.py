"""Blocks that depend on the prompt alone, such as a refiner of its tokens, run once for an image.

Nothing says which those are. They are the ones that are given the same inputs at two steps.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.open_sizes import Symbols
from ...cuda.graphs import Later

MAX_BYTES = 128 << 20
"""Of the inputs and results that are kept during one image."""


class InputsChanged(Exception):
    """A block's result was reused for other inputs. The image has to start again, and will then not reuse it."""


class KeptRun(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    symbols: Symbols


class PromptWork:
    """Serves one network."""

    def __init__(self) -> None:
        self._varying_kinds: set[str] = set()
        self._steady_blocks: set[int] = set()
        self._runs: dict[Hashable, KeptRun] = {}
        self._unread: list[tuple[str, Later]] = []
        self._due: list[tuple[str, Later]] = []
        self._bytes = 0

    def may_repeat(self, kind: str) -> bool:
        return kind not in self._varying_kinds

    def is_steady(self, block: nn.Module) -> bool:
        return id(block) in self._steady_blocks

    def keep(self, block: nn.Module, key: Hashable, run: KeptRun) -> None:
        """Keep a copy of a run, while there is room. `key` is equal for calls of one form with one prompt."""
        size = sum(each.nbytes for each in (*run.inputs, *run.outputs))
        if self._bytes + size <= MAX_BYTES and (id(block), key) not in self._runs:
            self._bytes += size
            inputs, outputs = ([each.clone() for each in some] for some in (run.inputs, run.outputs))
            self._runs[id(block), key] = KeptRun(inputs, outputs, run.symbols)

    def find(self, block: nn.Module, kind: str, key: Hashable, inputs: Sequence[Tensor]) -> KeptRun | None:
        """Return an earlier run on these inputs. Only a block's first comparison waits for the card."""
        if (run := self._runs.get((id(block), key))) is None:
            return None
        differs = torch.stack([(now != then).any() for now, then in zip(inputs, run.inputs, strict=True)]).any()
        if self.is_steady(block):
            self._unread.append((kind, Later(differs)))
        elif differs.item():
            self._varying_kinds.add(kind)
            return None
        self._steady_blocks.add(id(block))
        return run

    def verify(self, to_the_end: bool = False) -> None:
        """Raise if inputs have differed in the call before this one, or with `to_the_end`, in any."""
        due, self._due, self._unread = self._due + self._unread * to_the_end, self._unread, []
        if changed := {kind for kind, differs in due if differs.value()}:
            self._varying_kinds |= changed
            raise InputsChanged

    def end_image(self) -> None:
        self._runs, self._unread, self._due, self._bytes = {}, [], [], 0
