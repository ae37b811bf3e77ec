"""`tune=True` for a network whose engine is built within its calls."""

from collections.abc import Sequence

from ...core.reasons import Reason
from ...service.orders import Target
from ...store import Manifest, Spec
from ...store.manifest import Example
from .host import idle


class TunedTarget(Target):
    """A call that waits for a build also waits for its tuning, so that all images run on the same plans."""

    def extend(
        self, spec: Spec, examples: Sequence[Example], wait: bool = False, shared: bool = False
    ) -> Reason | None:
        if (said := super().extend(spec, examples, wait, shared)) is None and wait:
            self.wait_for_tuning(self.store.find_intact(spec.name))
        return said

    def wait_for_tuning(self, engine: Manifest | None) -> None:
        if engine and (job := self.tune_if_needed(engine)) and job.is_pending:
            with idle(self.device):
                job.wait()
