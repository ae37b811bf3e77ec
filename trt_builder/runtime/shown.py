"""What the builds under way have been shown. Watching those calls again would only slow PyTorch."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from ..core.profiles import CallShape
from ..store.manifest import Example

# Outlives each selector, because each change of a LoRA makes a new one.
_sizes: dict[Hashable, set[CallShape]] = {}


class Shown:
    """The image that orders a build shows it all of its steps. A later one of another size shows it one call."""

    def __init__(self, model: Hashable) -> None:
        """Those with an equal `model` show their calls to the same builds."""
        self.unserved: CallShape | None = None
        """This image's call that has no engine."""
        self.joins_a_build = False
        """Whether that was under way before this image had shown anything."""
        self._examples: set[Example] = set()
        self._sizes = _sizes.setdefault(model, set())

    def has_size_of(self, call: CallShape) -> bool:
        return replace(call, tokens=0) in self._sizes

    def note_unserved(self, call: CallShape, is_being_built: bool) -> None:
        self.unserved = call
        self.joins_a_build = is_being_built and (self.joins_a_build or not self._examples)
        if not is_being_built:
            self._sizes.clear()

    def add(self, examples: Iterable[Example]) -> list[Example]:
        """Return those that are new in this image."""
        new = [each for each in examples if each not in self._examples]
        self._examples.update(new)
        return new

    def finish_size(self) -> None:
        if self.unserved and self._examples:
            self._sizes.add(replace(self.unserved, tokens=0))

    def next_image(self) -> None:
        self.finish_size()
        self._examples.clear()
