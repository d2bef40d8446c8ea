"""A run's folder and the files in it."""

from fedcore.runs.checkpoint import Checkpoint
from fedcore.runs.folder import Event, Listener, RunFolder

__all__ = ["Checkpoint", "Event", "Listener", "RunFolder"]
