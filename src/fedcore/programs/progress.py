"""What a checkpoint holds besides tensors."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from fedcore.messages import Entry
from fedcore.selection import Site
from fedcore.training.objectives import Scores


@dataclass(kw_only=True)
class Progress:
    run: str
    version: int = 0
    rounds: int = 0
    updates: int = 0
    rejected: int = 0
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    opening_bytes: int = 0  # before the first task
    sum_range: float = 1024.0  # of the next secure sum
    time_to_goal: float | None = None
    rounds_to_goal: int | None = None
    bytes_to_goal: int | None = None
    scores: Scores | None = None  # set once the final evaluation is done
    details: dict[str, Any] = field(default_factory=dict)
    site_scores: dict[str, Scores] = field(default_factory=dict)


@dataclass(kw_only=True)
class SavedState:
    progress: Progress
    entries: tuple[Entry, ...]
    sites: list[Site]
    present: list[str]

    def to_json(self) -> str:
        return _adapter().dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "SavedState":
        return _adapter().validate_json(text)


@cache
def _adapter() -> TypeAdapter[SavedState]:
    return TypeAdapter(SavedState)
