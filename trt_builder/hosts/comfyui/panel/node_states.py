"""What each node has been asked and has run. What it shows is derived from these facts when it is read."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ....core.host import Architecture
from ....core.lru import keep_recent
from ....service.jobs import JOBS
from .. import running

if TYPE_CHECKING:
    from ....cuda.timeline import Timeline
    from ....runtime.report import Report

Key = tuple[str, str]
"""The ids of a workflow and of a node."""
_MAX_NODES = 256


@dataclass(frozen=True)
class Image:
    """One run of a sampler, or of a VAE."""

    architecture: Architecture
    report: "Report"
    timeline: "Timeline"
    started: float
    key: Hashable
    """Equal for images of one size on the same engines."""


@dataclass
class NodeState:
    builds: bool = False
    engine: str | None = None
    """The one that it has ordered, or that it names."""
    message: str = ""
    """Why it does nothing."""
    has_raised: bool = False
    advice: str = ""
    """For when nothing else is in the way."""
    image: Image | None = None


STATES: dict[Key, NodeState] = {}
"""The one that ran last comes last."""
_versions: dict[Key, tuple[dict[str, Any], int]] = {}


def state_of(node_id: str | None) -> NodeState:
    """Return a node's state in the workflow that is running."""
    return STATES.get((running.workflow(), str(node_id))) or begin(node_id)


def begin(node_id: str | None, builds: bool = False, engine: str | None = None) -> NodeState:
    state = NodeState(builds, engine)
    return keep_recent(STATES, (running.workflow(), node_id), state, _MAX_NODES) if node_id is not None else state


def version(node_id: str | None, inputs: dict[str, Any]) -> str:
    """Return the value for `IS_CHANGED`, which changes when a cached result would leave the node's state untrue."""
    key = running.workflow(), str(node_id)
    (before, count), state = _versions.get(key, (inputs, 0)), STATES.get(key, NodeState())
    count += inputs != before or state.has_raised or lacks_its_engine(state)
    keep_recent(_versions, key, (inputs, count), _MAX_NODES)
    return f"{key[0]} {count}"


def lacks_its_engine(state: NodeState) -> bool:
    store, name = running.store(), state.engine
    if name is None or any(job.name == name for job in JOBS.pending(store)):
        return False
    return not store.find_intact(name) if state.builds else name not in store.names()
