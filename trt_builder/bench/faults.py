"""A tactic that does not compile is a fault of ours. Users get another in its place, and the benchmark fails."""

from ..core.errors import EngineError
from ..service.jobs import JOBS


def require_every_tactic() -> None:
    """Raise for the first tactic that failed to compile in any engine that this process has built."""
    for engine in filter(None, (job.engine for job in JOBS.all())):
        if choice := next((each for each in engine.choices if each.uncompiled), None):
            tactic = choice.uncompiled[0]
            raise EngineError(f"{tactic} did not compile for {choice} in {engine.name}. {choice.rejected[tactic]}")
