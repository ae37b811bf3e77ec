"""What each node has been asked and has run. What it shows is derived from these facts when it is read."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ....core.lru import keep_recent
from ....service.jobs import JOBS
from .. import running

if TYPE_CHECKING:
    from .passes import Passes

Key = tuple[str, str]
"""The ids of a workflow and of a node."""
_MAX_NODES = 256


@dataclass
class NodeState:
    builds: bool = False
    engine: str | None = None
    """The one that it has ordered, or that it names."""
    message: str = ""
    """Why it does nothing."""
    has_raised: bool = False
    advice: str = ""
    """A Build node's."""
    passes: "Passes | None" = None
    """Those of the last run in which its model ran."""
    took_part: bool = True
    """Whether its workflow's last result needed it."""


STATES: dict[Key, NodeState] = {}
"""The one that ran last comes last."""
_versions: dict[Key, tuple[dict[str, Any], int]] = {}


def state_of(node_id: str | None) -> NodeState:
    """Return a node's state in the workflow that is running."""
    return STATES.get((running.workflow(), str(node_id))) or begin(node_id)


def begin(node_id: str | None, builds: bool = False, engine: str | None = None) -> NodeState:
    state = NodeState(builds, engine)
    return keep_recent(STATES, (running.workflow(), node_id), state, _MAX_NODES) if node_id is not None else state


def note_needed(nodes: Collection[str]) -> None:
    """Note which nodes the results of the running workflow have needed, from the cache or not."""
    for (workflow, node), state in list(STATES.items()):
        if workflow == running.workflow():
            state.took_part = node in nodes


def version(node_id: str | None, inputs: dict[str, Any]) -> str:
    """Return the value for `IS_CHANGED`, which changes when a cached result would leave the node's state untrue."""
    key = running.workflow(), str(node_id)
    (before, count), state = _versions.get(key, (inputs, 0)), STATES.get(key, NodeState())
    would_order = state.passes is not None and state.passes.orders and state.passes.has_lost_an_engine
    count += inputs != before or state.has_raised or lacks_its_engine(state) or would_order
    keep_recent(_versions, key, (inputs, count), _MAX_NODES)
    return f"{key[0]} {count}"


def lacks_its_engine(state: NodeState) -> bool:
    store, name = running.store(), state.engine
    if name is None or any(job.name == name for job in JOBS.pending(store)):
        return False
    return not store.find_intact(name) if state.builds else name not in store.names()
