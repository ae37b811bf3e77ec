"""Putting whatever a workflow hands to a loader on engines."""

from typing import Any

from ....runtime.selection import Preferences
from ..panel.node_states import begin
from ..panel.status import Status, passing_through
from .holders import SOURCE, holder_with_engines, is_vae, stages_of
from .model import with_engines
from .obstacles import KEY
from .vae import vae_with_engines


def any_with_engines(source: Any, preferences: Preferences, node_id: str | None = None) -> Any:
    """Return a copy that runs on engines, or `source` itself if they can do nothing for it."""
    if hasattr(getattr(source, "model", None), "diffusion_model"):
        return with_engines(source, preferences, node_id)
    if is_vae(source):
        return vae_with_engines(source, preferences, node_id)
    begin(node_id)
    with passing_through(node_id):
        return holder_with_engines(source, preferences, Status(node_id))
    return source


def has_a_loader(source: Any) -> bool:
    return KEY in getattr(source, "attachments", ()) or hasattr(source, SOURCE) or bool(stages_of(source))
